"""Train the demo's model with diffusers, and its winter LoRA with PEFT. It takes about half an hour on one core."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any

import torch
from demo_inputs import SUBJECTS, TIMES, to_latent, words
from drawings import draw
from environment import ROOT
from safetensors.torch import save_file

_WAN = {"num_attention_heads": 2, "ffn_dim": 512, "num_layers": 6}
_ADAPTED = r"blocks\..*\.(to_q|to_k|to_v|to_out\.0|net\.0\.proj|net\.2)"
_MAKERS_NAMES = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "net.": "", ".proj": ""}
_MODEL_STEPS, _LORA_STEPS, _WARM_UP = 3000, 2000, 50
_BATCH, _RANK = 16, 16
_SHIFT = 2.5  # towards much noise, where the picture's layout is decided


def train(model: Any, optimizers: Sequence[torch.optim.Optimizer], steps: int, is_winter: bool) -> None:
    """Flow matching, on pictures that are each drawn once."""
    chance, total = Random(is_winter), 0.0
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(own, lambda step: min((step + 1) / _WARM_UP, 1, 2 * (1 - step / steps)))
        for own in optimizers
    ]
    for step in range(1, steps + 1):
        prompts = [(chance.choice(SUBJECTS), chance.choice(TIMES)) for _ in range(_BATCH)]
        clean = to_latent(torch.stack([draw(*prompt, is_winter, chance) for prompt in prompts]))
        noise, even = torch.randn_like(clean), torch.rand(_BATCH)
        sigma = _SHIFT * even / (1 + (_SHIFT - 1) * even)
        noisy, text = clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), torch.stack([words(*own) for own in prompts])
        with torch.autocast("cpu", torch.bfloat16):
            velocity = model(noisy, 1000 * sigma, text).sample
        loss = torch.nn.functional.mse_loss(velocity.float(), noise - clean)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        total += loss.item()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {total / 100:.4f}", flush=True)
            total = 0.0


def for_stock(name: str) -> str:
    """ComfyUI's own Load LoRA reads only the names of Wan's makers."""
    for theirs, makers in _MAKERS_NAMES.items():
        name = name.replace(theirs, makers)
    return f"diffusion_model.{name}"


def train_model(folder: Path) -> None:
    torch.manual_seed(0)
    model = import_module("diffusers").WanTransformer3DModel(**_WAN)
    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.startswith("blocks.") and named[name].ndim == 2]
    muon = torch.optim.Muon(matrices, 2e-3, weight_decay=0.01, ns_steps=3, adjust_lr_fn="match_rms_adamw")
    train(model, [muon, torch.optim.AdamW(named.values(), 1e-3, fused=True)], _MODEL_STEPS, is_winter=False)
    model.bfloat16().save_pretrained(folder / "model", max_shard_size="5MB")


def train_lora(folder: Path) -> None:
    model, peft = (
        import_module("diffusers").WanTransformer3DModel.from_pretrained(folder / "model"),
        import_module("peft"),
    )
    torch.manual_seed(0)
    model.float().add_adapter(peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=_ADAPTED))
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    train(model, [torch.optim.AdamW(adapter, 3e-3, fused=True)], _LORA_STEPS, is_winter=True)
    state = {for_stock(name): tensor.bfloat16() for name, tensor in peft.get_peft_model_state_dict(model).items()}
    save_file(state, folder / "winter.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "demo")
    parser.add_argument("--lora-only", action="store_true", help="keep the model that is there")
    arguments = parser.parse_args()
    if not arguments.lora_only:
        train_model(arguments.output)
    train_lora(arguments.output)


if __name__ == "__main__":
    main()
