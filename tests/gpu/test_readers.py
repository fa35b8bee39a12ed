"""Stock's nodes that read a model's weights, once it has been on the GPU."""

import pytest
from comfy_extras.nodes_lora_extract import LoraSave
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSubtract
from in_process import as_node
from safetensors.torch import load_file

from support import answers, gpu, host, quantized

CHAINS = {
    "sidecars": lambda lora: host.stack(host.load(gpu.model_file(format="int8_convrot")), lora, mode="runtime"),
    "quantized": lambda lora: host.fp8(host.stack(host.load(gpu.model_file()), lora), format="int8_convrot"),
    "streamed": lambda lora: host.offload(host.stack(host.load(gpu.model_file()), lora), resident_blocks=1),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_merge_and_an_extracted_lora_have_the_models_lora(models, chain):
    (name, lora), weights = gpu.lora(size=0.4), gpu.weights()
    ours, base = CHAINS[chain]((name, 1.0)), host.unet(gpu.model_file())
    plain, expected = gpu.sample(base), gpu.merged_latent(weights, "wan-256", (lora, 0.5))
    gpu.sample(ours)
    for pair in ((ours, base), (base, ours)):
        found = gpu.sample(ModelMergeSimple().merge(*pair, 0.5)[0])
        assert gpu.effect_error(found, plain, expected, plain) < 0.15
    with as_node():
        LoraSave.execute("extracted", 4, "full_diff", False, ModelSubtract().merge(ours, base, 1.0)[0])
    (path,) = models.glob("output/extracted*")
    saved, merged = load_file(path), answers.merged(weights, (lora, 1.0))
    for module in quantized.main_linears(weights):
        change = merged[f"{module}.weight"] - weights[f"{module}.weight"]
        assert answers.error(saved[f"diffusion_model.{module}.diff"], change) < 0.05
