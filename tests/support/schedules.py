"""The answer for a LoRA that follows the steps: stock's sampler, one step at a time, on float64 merges."""

import torch
from blank_inputs import BlankInputs
from in_process import as_node

from support import answers, host

STEPS = 4
LEVELS = {
    (0.0, 0.5, "none"): (1, 1, 0, 0),
    (0.25, 0.75, "none"): (0, 1, 1, 0),
    (0.0, 1.0, "out"): (1, 0.75, 0.5, 0.25),
    (0.5, 1.0, "in"): (0, 0, 0, 0.5),
}
"""For each schedule, the share of its strength that a LoRA has at each of four even steps."""


@as_node()
def chained(*models):
    """The latent when each model takes an equal share of the steps, in a sampler of its own."""
    text, latent = BlankInputs().make(models[0], 8)
    text[0][1]["unprocessed_ltxav_embeds"] = True  # as LTX-2's text encoder says, so that its connectors run
    found = latent["samples"]
    noise = host.comfy.sample.prepare_noise(found, 1)
    for number, model in enumerate(models):
        steps = {"start_step": number * STEPS // len(models), "last_step": (number + 1) * STEPS // len(models)}
        settings = (noise * (number == 0), STEPS, 1.0, "euler", "simple", text, text, found)
        found = host.comfy.sample.sample(model, *settings, **steps, disable_pbar=True, seed=1)
    return (torch.cat([part.flatten() for part in found.unbind()]) if found.is_nested else found).cpu()


def expected(weights, lora, levels):
    """`lora` may also hold `diff`, `diff_b` and `diff_m` tensors."""

    def model(level):
        merged = answers.merged(weights, (lora, level))
        for name, change in lora.items():
            module, _, ending = name.removeprefix("diffusion_model.").rpartition(".")
            if leaf := {"diff": "weight", "diff_b": "bias", "diff_m": "modulation"}.get(ending):
                merged[f"{module}.{leaf}"] = merged[f"{module}.{leaf}"] + level * change
        return host.unet(
            host.put(
                "diffusion_models", f"level{level}.safetensors", {n: t.to(torch.float32) for n, t in merged.items()}
            )
        )

    models = {level: model(level) for level in set(levels)}
    return chained(*(models[level] for level in levels))


def row(name, schedule):
    return name, 1.0, None, "", True, *schedule
