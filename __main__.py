"""The `weightlift` command."""

import argparse
import gc
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import TYPE_CHECKING

if not __package__:  # as `python FOLDER`, for a Python that has not installed the pack
    _package = spec_from_file_location("weightlift", os.path.join(os.path.dirname(__file__), "__init__.py"))
    assert _package is not None
    assert _package.loader is not None
    sys.modules["weightlift"] = module_from_spec(_package)
    _package.loader.exec_module(sys.modules["weightlift"])
    sys.exit(import_module("weightlift.__main__").main())

from . import __version__
from .loaders.common.errors import WeightliftError

if TYPE_CHECKING:
    from .loaders.lora.stack import Lora

# Spelled out, so that --help does not wait for torch.
_FORMATS = ("fp8_e4m3fn", "fp8_e5m2", "int8", "mxfp8", "int8_convrot", "nvfp4", "w4a8", "w6a8", "auto")
_LAYOUTS = ("comfy", "original", "diffusers")
_LORA_LAYOUTS = ("comfy", "kohya", "diffusers")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="weightlift", description="Inspect, bake and merge checkpoints and LoRAs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="say what a checkpoint, a LoRA or a folder of LoRAs is, from headers")
    bake = commands.add_parser("bake", help="merge shards and LoRAs, quantize, and write the result")
    for command in (inspect, bake):
        command.add_argument("source", metavar="SOURCE", help="any file of a set, its index, its folder, or a Hub id")
        command.add_argument("--lora", action="append", default=[], metavar="FILE[:STRENGTH]", help="may be repeated")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    bake.add_argument(
        "--format", choices=_FORMATS, help="quantize the linear layers inside blocks (default: keep dtypes)"
    )
    split = bake.add_mutually_exclusive_group()
    split.add_argument("--max-shard-size", metavar="SIZE", help="write shards of at most this size, such as 5GB")
    split.add_argument("--per-block", action="store_true", help="write one file per block")
    bake.add_argument("-o", "--output", required=True, metavar="OUT", help="a .safetensors file, or a folder for a set")
    bake.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    bake.add_argument("--include-keys", metavar="KEYS", help="quantize these layers instead: substrings or globs")
    bake.add_argument("--exclude-keys", metavar="KEYS", help="keep these layers in full precision")
    bake.add_argument("--fast-matmul", action="store_true", help="let ComfyUI quantize activations too")
    bake.add_argument("--strict", action="store_true", help="refuse a LoRA that does not apply in full")
    bake.add_argument(
        "--max-error", type=float, default=0.0, metavar="PERCENT", help="keep a layer whose error is over this"
    )
    bake.add_argument(
        "--size-gb", type=float, default=0.0, metavar="GB", help="fit this size, with no layer below any --format"
    )
    bake.add_argument("--layout", choices=_LAYOUTS, help="whose tensor names to write (default for one file: comfy)")
    bake.add_argument("--calibration", metavar="FILE", help="round more exactly, with error feedback from this")
    merge = commands.add_parser("merge-loras", help="write LoRAs as one: merged, converted or made smaller")
    merge.add_argument("source", metavar="MODEL", help="the model that they are for; usually only its headers are read")
    merge.add_argument("--lora", action="append", required=True, metavar="FILE[:STRENGTH]", help="may be repeated")
    merge.add_argument(
        "--max-rank", type=int, default=0, metavar="N", help="shrink to this rank (default: lose nothing)"
    )
    merge.add_argument("--layout", choices=_LORA_LAYOUTS, default="comfy", help="whose names to write (default: comfy)")
    merge.add_argument("-o", "--output", required=True, metavar="OUT", help="a .safetensors file")
    merge.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    merge.add_argument("--strict", action="store_true", help="refuse a LoRA that does not apply in full")
    return parser


def split_strength(argument: str) -> tuple[str, float]:
    """`FILE[:STRENGTH]`. Only a number after the last colon is a strength, so drive letters stay in the path."""
    path, _, strength = argument.rpartition(":")
    try:
        return (path, float(strength)) if path and not os.path.exists(argument) else (argument, 1.0)
    except ValueError:
        with_comma = re.fullmatch(r"\s*[-+]?[0-9]*,[0-9]+\s*", strength)
        if with_comma or os.path.isfile(path) or (len(path) > 1 and os.path.isdir(path)):  # one letter is a drive
            remedy = f"Write it with a point: {strength.replace(',', '.')}" if with_comma else "Give one such as 0.8"
            raise WeightliftError(f"{path}: its strength, '{strength}', is not a number. {remedy}.") from None
        return argument, 1.0


def _loras(arguments: argparse.Namespace) -> "list[Lora]":
    from .loaders.lora.stack import Lora

    return [Lora(*split_strength(argument)) for argument in arguments.lora]


def _inspect(arguments: argparse.Namespace) -> None:
    from .loaders.checkpoint.mapping import Checkpoint
    from .loaders.library.inspection import Inspection
    from .loaders.library.lora_inspection import loras_in, summary_of

    loras = _loras(arguments)
    gc.freeze()  # or a large model's names set off collections that walk all of torch's objects
    try:
        if not loras and (listed := loras_in(arguments.source)):
            lines = [json.dumps([own.as_json() for own in listed], indent=2)] if arguments.json else None
            for line in lines or (own.line() for own in listed):
                print(line)
            return
        checkpoint = Checkpoint(arguments.source)
        found = (None if loras else summary_of(checkpoint)) or Inspection(checkpoint, loras)
    finally:
        gc.unfreeze()
    print(json.dumps(found.as_json(), indent=2) if arguments.json else "\n".join(found.lines()))
    if isinstance(found, Inspection):
        found.weights.check_complete()


def _bake(arguments: argparse.Namespace) -> None:
    from .loaders.common.progress import terminal_bar
    from .loaders.execute.world import torchrun_group
    from .loaders.library.bake import bake
    from .loaders.library.recipe import Recipe

    recipe = Recipe(
        arguments.source,
        _loras(arguments),
        arguments.format,
        quantize_include=arguments.include_keys,
        quantize_exclude=arguments.exclude_keys,
        fast_matmul=arguments.fast_matmul,
        strict=arguments.strict,
        max_error=arguments.max_error,
        size_gb=arguments.size_gb,
        layout=arguments.layout,
        calibration=arguments.calibration,
    )
    with torchrun_group() as group:
        speaks = group is None or group.rank() == 0
        with terminal_bar("bake") if speaks else nullcontext() as progress:
            baked = bake(
                recipe,
                arguments.output,
                max_shard_size=arguments.max_shard_size,
                per_block=arguments.per_block,
                overwrite=arguments.overwrite,
                progress=progress,
                group=group,
            )
    if speaks:
        print(baked.report)


def _merge_loras(arguments: argparse.Namespace) -> None:
    from .loaders.common.progress import terminal_bar
    from .loaders.library.merge_loras import merge_loras

    options = {name: getattr(arguments, name) for name in ("max_rank", "layout", "strict", "overwrite")}
    with terminal_bar("merge") as progress:
        merged = merge_loras(arguments.source, _loras(arguments), arguments.output, progress=progress, **options)
    print(merged.report)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if argv is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="backslashreplace")  # names in any script, on any console
    try:
        {"inspect": _inspect, "bake": _bake, "merge-loras": _merge_loras}[arguments.command](arguments)
    except (WeightliftError, OSError) as error:
        print(f"weightlift: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("weightlift: stopped", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
