"""Every kind of linear layer, in each family and format, judged by what its LoRA does to the latent.

The answer is stock's latent for a float64 merge into the weights that comfy-kitchen reads from the file.
"""

import re
from collections import defaultdict

import pytest
import samples
import torch

from support import answers, host, quantized

FAMILIES = ("wan-256", "h3", "ltx2", "flux-256", "hunyuanvideo-256")


def small(family):
    wide = {"hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 1}
    changes = wide if family.startswith(("flux", "hunyuan")) else {"num_layers": 1} if family != "ltx2" else {}
    architecture = family if family in samples.CONFIGS else family.removesuffix("-256")
    return samples.random_weights(samples.shapes_of(architecture, **changes))


@pytest.mark.parametrize("format", ["int8_convrot", "fp8", "nvfp4", "unscaled", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.each_value
def test_a_lora_on_each_kind_of_layer_has_its_full_effect(family, format):
    header, weights, kinds = samples.HEADERS.get(family), small(family), defaultdict(list)
    tensors, exact = quantized.quantize(weights, format)
    for module in quantized.main_linears(weights):
        kinds[re.sub(r"\d+(?=\.)", "N", module, count=1)].append(module)
    model = host.load(host.put("diffusion_models", "model.safetensors", tensors, header))
    with torch.inference_mode():
        plain = {name: tensor.float().clone() for name, tensor in exact.items()}
        reference = host.comfy.sd.load_diffusion_model_state_dict(plain, {}, header)
    ours, theirs = host.sample(model, steps=1), host.sample(reference, steps=1)
    noise, shapes = answers.error(ours, theirs), {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for number, (kind, modules) in enumerate(kinds.items()):
        lora = samples.random_lora(shapes, modules, 8, number, None, 2.0)
        name = host.put("loras", f"{number}.safetensors", lora)
        merged = answers.merged({f"{module}.weight": exact[f"{module}.weight"] for module in modules}, (lora, 1.0))
        answer = reference.clone()
        answer.add_patches({f"diffusion_model.{key}": ("set", (weight.float(),)) for key, weight in merged.items()})
        found = host.sample(host.stack(model, (name, 1.0), mode="runtime" if format == "bf16" else "auto"), steps=1)
        expected = host.sample(answer, steps=1)
        assert answers.error(expected, theirs) > max(noise, 1e-4), f"{kind} has too little effect to be judged"
        assert answers.surviving_share(found - ours + theirs, theirs, expected) == pytest.approx(1, abs=0.05), kind
