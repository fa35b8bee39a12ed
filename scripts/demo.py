"""Queue the four-node graph in a real ComfyUI, print what each node reports, and save a sheet of pictures."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import demo_sheet
import graphs
import torch
from comfy_server import JobError, Server, ServerError, install_pack
from environment import ROOT, comfyui_dir, import_pack
from PIL.Image import Image
from safetensors.torch import load_file


def copy_own_model(base: Path) -> str:
    model = shutil.copytree(ROOT / "demo" / "model", base / "models" / "diffusion_models" / "small_wan")
    (base / "models" / "loras").mkdir()
    shutil.copy(ROOT / "demo" / demo_sheet.LORA, base / "models" / "loras")
    demo_sheet.bake_formats(model)
    return f"small_wan/{min(model.glob('*.safetensors')).name}"


def offer(paths: Sequence[Path], kind: str, folders: dict[str, dict[str, str]]) -> list[str]:
    """Make the user's files visible to ComfyUI where they are, and return their names there."""
    for path in paths:
        if not path.exists():
            sys.exit(f"{path} does not exist. Check the path.")
        folders[f"own_{len(folders)}"] = {kind: str(path.absolute().parent)}
    return [path.absolute().name for path in paths]


def lora_file(path: Path) -> Path:
    """The node lists files, so a folder stands for the one LoRA in it."""
    found = list(path.glob("*.safetensors")) if path.is_dir() else [path]
    if len(found) != 1:
        sys.exit(f"{path} holds {len(found)} .safetensors files. Name the one to apply.")
    return found[0]


def save_sheet(sheet: Image, path: Path) -> None:
    try:
        sheet.save(path, "PNG")
    except OSError as error:
        sys.exit(f"{path} cannot be written ({error.strerror}). Give another place with --sheet.")
    print(f"The pictures, through stock's nodes and ours, are in {path.absolute()}.", flush=True)


def run(arguments: argparse.Namespace, base: Path) -> int:
    folders: dict[str, dict[str, str]] = {}
    import_pack()
    try:
        own = list(map(import_module("weightlift.__main__").split_strength, arguments.lora))
    except import_module("weightlift").WeightliftError as error:
        sys.exit(str(error))
    files = [lora_file(Path(path)) for path, _ in own]
    rows = list(zip(offer(files, "loras", folders), (s for _, s in own), strict=True))
    if arguments.checkpoint:
        checkpoint = offer([arguments.checkpoint], "diffusion_models", folders)[0]
    else:
        print("Using a small Wan that was trained on drawings, in 3 shards, and its winter LoRA.")
        checkpoint = copy_own_model(base)
        rows = rows or [(demo_sheet.LORA, 1.0)]
    install_pack(base)
    for name in ("blank_inputs.py", "demo_inputs.py"):
        shutil.copy(ROOT / "scripts" / name, base / "custom_nodes")
    (base / "paths.yaml").write_text(json.dumps(folders))
    flags = ["--extra-model-paths-config", str(base / "paths.yaml"), *["--cpu"] * (not torch.cuda.is_available())]
    graph = graphs.sampled(graphs.load(checkpoint), graphs.stack(rows), graphs.fp8(), graphs.offload(resident_blocks=2))
    print("Starting ComfyUI...", flush=True)
    with Server(comfyui_dir(), base, flags, arguments.port) as server:
        started = time.perf_counter()
        try:
            outputs = server.run(graph)["outputs"]
        except JobError as error:
            print(f"\n{error}", file=sys.stderr)
            return 1
        for number in "1234":
            title = server.call(f"/object_info/{graph[number]['class_type']}").popitem()[1]["display_name"]
            print(f"\n{title}", *outputs[number]["text"][0].splitlines(), sep="\n  ")
        latent = load_file(base / "output" / outputs["latent"]["latents"][0]["filename"])["latent_tensor"]
        print(f"\nKSampler made a latent of {list(latent.shape)}, with a deviation of {latent.std():.3f}.")
        print(f"The job took {time.perf_counter() - started:.1f} s.", flush=True)
        if not arguments.checkpoint:
            save_sheet(demo_sheet.draw_sheet(server, checkpoint, base / "output"), arguments.sheet)
        if arguments.serve:
            print(f"ComfyUI is at {server.url}, and the jobs are in its history. Ctrl+C stops it.", flush=True)
            server.process.wait()
    return 0


def main() -> int:
    from dev import build_parser

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names in any script, redirected
    with tempfile.TemporaryDirectory(prefix="weightlift-demo-", ignore_cleanup_errors=True) as base:
        try:
            return run(build_parser().parse_args(["demo", *sys.argv[1:]]), Path(base))
        except ServerError as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            return 0


if __name__ == "__main__":
    sys.exit(main())
