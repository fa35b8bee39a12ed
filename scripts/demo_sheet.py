"""The demo's sheet: its model without and with the LoRA, in 16 bits, FP8 and 4 bits, through stock's nodes and ours."""

from pathlib import Path
from typing import Any

import graphs
from comfy_server import Server
from demo_inputs import SIDE
from environment import import_pack
from PIL import Image, ImageDraw, ImageFont

LORA = "winter.safetensors"
_PROMPTS = (("house", "noon"), ("tree", "sunset"), ("tower", "night"))
_FORMATS = {"fp8_e4m3fn": "FP8", "nvfp4": "4 bits"}
_STEPS, _CELL, _GAP, _HEADING = 20, 5 * SIDE, 6, 48

Graph = dict[str, Any]


def bake_formats(model: Path) -> None:
    """Both routes start from the same files."""
    for format in _FORMATS:
        import_pack().bake(import_pack().Recipe(model, format=format), model.with_name(f"{format}.safetensors"))


def _columns(checkpoint: str) -> dict[str, Graph]:
    """Each graph's last node has its model."""
    winter = graphs.stack([(LORA, 1.0)])
    columns = {"16 bits\nno LoRA": graphs.chain(graphs.load(checkpoint))}
    columns["16 bits\nwinter LoRA"] = graphs.chain(graphs.load(checkpoint), winter)
    for format, title in _FORMATS.items():
        columns[f"{title}\nstock's Load LoRA"] = graphs.chain(
            ("UNETLoader", {"unet_name": f"{format}.safetensors", "weight_dtype": "default"}),
            ("LoraLoaderModelOnly", {"lora_name": LORA, "strength_model": 1.0}),
        )
        columns[f"{title}\nApply LoRA Stack"] = graphs.chain(graphs.load(f"{format}.safetensors"), winter)
    return columns


def _with_pictures(chain: Graph) -> Graph:
    graph, settings = dict(chain), {"steps": _STEPS, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    for seed, (subject, time) in enumerate(_PROMPTS):
        given, sampler, decoder = (f"{subject} {part}" for part in ("inputs", "sampler", "decoder"))
        links = {"model": [str(len(chain)), 0], "positive": [given, 0], "negative": [given, 0]}
        nodes = {
            given: ("DemoInputs", {"subject": subject, "time": time, "pictures": 1}),
            sampler: ("KSampler", {**links, **settings, "latent_image": [given, 1], "seed": seed, "denoise": 1.0}),
            decoder: ("VAEDecode", {"samples": [sampler, 0], "vae": [given, 2]}),
            subject: ("SaveImage", {"images": [decoder, 0], "filename_prefix": subject}),
        }
        graph |= {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}
    return graph


def draw_sheet(server: Server, checkpoint: str, output: Path) -> Image.Image:
    """`output` is the server's output folder."""
    columns, step = _columns(checkpoint), _CELL + _GAP
    sheet = Image.new("RGB", (_GAP + step * len(columns), _HEADING + step * len(_PROMPTS)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for column, (title, chain) in enumerate(columns.items()):
        outputs, left = server.run(_with_pictures(chain))["outputs"], _GAP + column * step
        pen.multiline_text((left + _CELL // 2, _GAP), title, "black", font, anchor="ma", align="center")
        for row, (subject, _) in enumerate(_PROMPTS):
            with Image.open(output / outputs[subject]["images"][0]["filename"]) as picture:
                sheet.paste(picture.resize((_CELL, _CELL), Image.Resampling.NEAREST), (left, _HEADING + row * step))
    return sheet
