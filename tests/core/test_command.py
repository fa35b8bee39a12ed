import json
import os
import subprocess
import sys

import pytest
import samples
from comfy_server import install_pack
from safetensors.torch import load_file

from support import diffusers_models, docs, files
from weightlift import __version__
from weightlift.__main__ import build_parser, main, split_strength
from weightlift.loaders.quant import CODECS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    diffusers_models.build("wan").save_pretrained("wan", max_shard_size="300KB")
    shapes = {f"blocks.0.cross_attn.{name}.weight": (96, 96) for name in ("q", "k", "k_img")}
    files.save(tmp_path / "orbit.safetensors", samples.random_lora(shapes, samples.block_linears(shapes), 4, 0, 2.0))
    return tmp_path


def test_inspect(folder, capsys):
    assert main(["inspect", "wan", "--lora", "orbit.safetensors:0.8", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    shards = sorted((folder / "wan").glob("*.safetensors"))
    assert (found["family"], found["complete"], found["files"]) == ("wan", True, [path.name for path in shards])
    assert found["bytes"] == sum(tensor.nbytes for path in shards for tensor in load_file(path).values())
    (lora,) = found["loras"]
    assert (lora["file"], lora["matched"], lora["unmatched"]) == (
        "orbit.safetensors",
        2,
        ["lora_unet_blocks_0_cross_attn_k_img"],
    )
    assert (
        main(["bake", "wan", "--lora", "orbit.safetensors:0.8", "--format", "fp8_e4m3fn", "-o", "out.safetensors"]) == 0
    )
    output = capsys.readouterr()
    assert "x0.80   2/3 layers   rank 4, kohya" in output.out
    assert "100%" in output.err
    assert sum(t.nbytes for t in load_file("out.safetensors").values()) == pytest.approx(found["fp8_bytes"], rel=0.01)
    assert main(["inspect", "out.safetensors"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("Wan, ComfyUI layout", "scaled fp8_e4m3fn", "complete", '"strength": 0.8'))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "absent.safetensors"], "does not exist"),
        (["inspect", "orbit.safetensors", "--lora", "orbit.safetensors"], "is a LoRA"),
        (["inspect", "wan", "--lora", "orbit.safetensors:nan"], "not a finite number"),
        (["bake", "wan", "--max-shard-size", "5", "-o", "out"], "not a shard size"),
        (["bake", "wan", "-o", "out"], ".safetensors"),
        (["bake", "wan", "--lora", "orbit.safetensors", "--strict", "-o", "out.safetensors"], "not in this model"),
        (["bake", "wan", "--per-block", "-o", "wan"], "own input"),
        (["bake", "wan", "-o", "orbit.safetensors/out.safetensors"], "cannot be written"),
    ],
)
def test_errors_are_one_line_on_stderr(folder, capsys, arguments, cause):
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert cause in output.err


def test_an_incomplete_model_is_shown_and_fails(folder, child_env):
    tensors = diffusers_models.build("wan").state_dict()
    del tensors["blocks.1.attn1.to_v.weight"]
    files.save(folder / "short.safetensors", tensors)
    done = subprocess.run(
        [sys.executable, "-m", "weightlift", "inspect", "short.safetensors"],
        env=child_env,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "incomplete: blocks.1.attn1.to_v.weight missing" in done.stdout


def test_the_packs_folder_runs_as_the_command_with_output_in_a_code_page(folder):
    """`-I` is as a portable ComfyUI's Python, which has neither the current folder nor PYTHONPATH on its path."""
    install_pack(folder, name := "ComfyUI-Weightlift 模型")
    (folder / "orbit.safetensors").rename("模型.safetensors")
    command = [sys.executable, "-s", folder / "custom_nodes" / name, "bake", "wan", "--lora", "模型.safetensors:0.8"]
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*command, "-o", "out.safetensors"], env=env, capture_output=True, encoding="cp1252")
    assert done.returncode == 0, done.stderr
    assert r"\u6a21\u578b.safetensors" in done.stdout
    assert len(load_file("out.safetensors")) == len(diffusers_models.build("wan").state_dict())
    done = subprocess.run([sys.executable, "-I", command[2] / "__main__.py", "--version"], capture_output=True)
    assert (done.stdout.decode().strip(), done.stderr) == (__version__, b"")


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("a.safetensors", ("a.safetensors", 1)),
        ("a.sft:-0.5", ("a.sft", -0.5)),
        (r"C:\l\a.sft", (r"C:\l\a.sft", 1)),
        ("D:/a.sft:.8", ("D:/a.sft", 0.8)),
    ],
)
def test_strengths_and_drive_letters(argument, expected):
    assert split_strength(argument) == expected


def test_a_strength_that_is_no_number_is_not_taken_for_a_missing_file(tmp_path, capsys):
    (lora := tmp_path / "style.safetensors").touch()
    assert main(["inspect", "model", "--lora", f"{lora}:0,8"]) == 1
    assert "style.safetensors: its strength, '0,8', is not a number" in capsys.readouterr().err


@pytest.mark.parametrize("format", CODECS)
def test_every_format_is_offered(format):
    assert build_parser().parse_args(["bake", "a", "--format", format, "-o", "b"]).format == format


def test_the_manuals_merge(folder):
    exec(docs.examples("saving-loras.md")[0], {})
    assert (folder / "one.safetensors").is_file()


def test_the_manuals_commands(folder):
    lines = "".join(docs.examples("command.md", "sh")).splitlines()
    assert [main(line.split()[1:]) for line in lines] == [0] * 8
    assert (folder / "wan_shards" / "model-00001-of-00001.safetensors").is_file()
