"""The names of Stable Diffusion's UNets in ComfyUI and in diffusers. They follow from its stages, so need no table."""

import re
from collections.abc import Collection, Iterator

_ENDS = {
    "conv_in": "input_blocks.0.0",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_CLASS_EMBEDDING = {"class_embedding.linear_1": "label_emb.0.0", "class_embedding.linear_2": "label_emb.0.2"}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_MOST_STAGES = 16


def comfy_names(names: Collection[str]) -> dict[str, str]:
    """ComfyUI's name for each of these of diffusers' that has one."""
    levels = _count(names, r"down_blocks\.(\d+)\.")
    attending = {int(found[1]) for name in names if (found := re.match(r"up_blocks\.(\d+)\.attentions", name))}
    pairs = _pairs(levels, _count(names, r"down_blocks\.0\.resnets\.(\d+)\."), attending)
    return _renamed(names, pairs | _CLASS_EMBEDDING) if any(".transformer_blocks." in name for name in names) else {}


def diffusers_names(names: Collection[str]) -> dict[str, str]:
    """diffusers' name for each of these of ComfyUI's that has one."""
    levels = 1 + sum(re.fullmatch(r"input_blocks\.\d+\.0\.op\.weight", name) is not None for name in names)
    each = _count(names, r"input_blocks\.(\d+)\.") // levels
    attending = (re.match(r"output_blocks\.(\d+)\.1\.transformer_blocks", name) for name in names)
    pairs = _pairs(levels, each - 1, {int(found[1]) // max(each, 1) for found in attending if found})
    return _renamed(names, {comfy: diffusers for diffusers, comfy in pairs.items()})


def _count(names: Collection[str], pattern: str) -> int:
    return min(len({found[1] for name in names if (found := re.match(pattern, name))}), _MOST_STAGES**2)


def _pairs(levels: int, resnets: int, attending: set[int]) -> dict[str, str]:
    stages = _ENDS | dict(_stages(min(levels, _MOST_STAGES), min(resnets, _MOST_STAGES), attending))
    inner = {
        f"{diffusers}.{theirs}": f"{comfy}.{ours}"
        for diffusers, comfy in stages.items()
        if ".resnets." in diffusers
        for theirs, ours in _RESNET.items()
    }
    return {diffusers: comfy for diffusers, comfy in stages.items() if ".resnets." not in diffusers} | inner


def _stages(levels: int, resnets: int, attending: set[int]) -> Iterator[tuple[str, str]]:
    """ComfyUI numbers the stages of all levels in one run. `attending` are the levels going up that have attention."""
    for level in range(levels):
        first = level * (resnets + 1)
        for number in range(resnets + 1):
            for place, kind in enumerate(("resnets", "attentions")):
                yield f"up_blocks.{level}.{kind}.{number}", f"output_blocks.{first + number}.{place}"
                if number < resnets:
                    yield f"down_blocks.{level}.{kind}.{number}", f"input_blocks.{first + number + 1}.{place}"
        yield f"down_blocks.{level}.downsamplers.0.conv", f"input_blocks.{first + resnets + 1}.0.op"
        yield f"up_blocks.{level}.upsamplers.0.conv", f"output_blocks.{first + resnets}.{1 + (level in attending)}.conv"


def _renamed(names: Collection[str], prefixes: dict[str, str]) -> dict[str, str]:
    renamed = {}
    for name in names:
        parts = name.split(".")
        longest_first = (".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1))
        if prefix := next((own for own in longest_first if own in prefixes), None):
            renamed[name] = prefixes[prefix] + name.removeprefix(prefix)
    return renamed
