"""Two and three real processes on loopback, under torchrun. The cases are in support/ranks.py."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import samples
import torch
from safetensors.torch import load_file

from support import answers, diffusers_models, docs, files, ranks
from support.matrix import cases
from weightlift import Checkpoint, Recipe, bake, load_broadcast
from weightlift.__main__ import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    diffusers_models.build("flux").save_pretrained(folder / "flux", max_shard_size="2MB")
    fused = {
        "double_blocks.0.img_attn.qkv.weight": (384, 128),
        "single_blocks.0.linear1.weight": (896, 128),
        "final_layer.adaLN_modulation.1.weight": (256, 128),
    }
    files.save(folder / "fused.safetensors", samples.random_lora(fused, [name[:-7] for name in fused], 8, 0, 4.0))
    split = [f"single_transformer_blocks.0.attn.to_{x}" for x in "kv"]
    dora = samples.random_lora({f"{name}.weight": (128, 128) for name in split}, split, 4, 1)
    scales = zip(split, (torch.rand(128, 1) + 0.5, torch.rand(1, 128) + 0.5), strict=True)
    files.save(
        folder / "dora.safetensors", dora | {f"diffusion_model.{name}.dora_scale": scale for name, scale in scales}
    )
    files.cut(files.save(folder / "cut.safetensors", dora), 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for format in ranks.CODECS:
            bake(ranks.recipe(format), f"expected_{format}.safetensors", device="cpu")
    return folder


def torchrun(size, folder, env, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if os.name == "nt":
        return started_by_hand(size, folder, env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}, arguments)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={size}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return subprocess.run(
        [*command, *arguments],
        cwd=folder,
        env=env | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=400,
    )


def started_by_hand(size, folder, env, arguments):
    """torchrun needs libuv, which torch for Windows lacks."""

    def run(rank):
        own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": -1}
        options = {"cwd": folder, "env": env | {name: str(value) for name, value in own.items()}, "timeout": 400}
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)

    with ThreadPoolExecutor(size) as threads:
        done = list(threads.map(run, range(size)))
    printed = "".join(one.stdout for one in done), "".join(one.stderr for one in done)
    return subprocess.CompletedProcess(arguments, max(one.returncode for one in done), *printed)


@pytest.fixture(scope="module", params=cases(3, full=[2]))
def outcomes(request, folder, child_env):
    done = torchrun(request.param, folder, child_env, "-m", "support.ranks")
    paths = sorted(folder.glob(f"outcomes_{request.param}_*.json"))
    assert len(paths) == request.param, done.stderr
    return [json.loads(path.read_text()) for path in paths]


@pytest.mark.parametrize("case", ranks.CASES)
def test_across_ranks(outcomes, case):
    for outcome in outcomes[:-1] if case == "a_rank_dies" else outcomes:
        assert outcome.get(case) == "passed", outcome.get(case)


@pytest.mark.parametrize(("size", "split"), cases((2, ["--max-shard-size", "1MB"]), full=[(3, [])]))
def test_bake_under_torchrun_writes_the_same_bytes(folder, child_env, monkeypatch, size, split):
    monkeypatch.chdir(folder)
    arguments = [
        "bake",
        "flux",
        "--lora",
        "fused.safetensors:0.7",
        "--lora",
        "dora.safetensors",
        "--format",
        "fp8_e4m3fn",
        *split,
        "-o",
    ]
    done = torchrun(size, folder, child_env, "-m", "weightlift", *arguments, f"many{size}.safetensors")
    assert (done.returncode, done.stdout.count("wrote")) == (0, 1), done.stderr
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main([*arguments, f"one{size}.safetensors"]) == 0
    many, one = (Checkpoint(f"{name}{size}.safetensors").files for name in ("many", "one"))
    assert [path.read_bytes() for path in many] == [path.read_bytes() for path in one]


def test_broadcast_without_a_process_group_is_a_plain_load(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    answers.assert_same(load_broadcast(ranks.recipe("int8")), load_file("expected_int8.safetensors"))


def test_the_manuals_example(folder, child_env, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "shard.py").write_text(docs.examples("distributed.md")[0])
    done = torchrun(2, folder, child_env, "shard.py")
    assert done.returncode == 0, done.stderr
    answers.assert_same(
        load_file("merged.safetensors"), dict(Recipe("flux", [("fused.safetensors", 0.7)]).stream(device="cpu"))
    )


SILENT_RANK = """
import os, pathlib, re, time, torch, torch.distributed as dist, weightlift
dist.init_process_group("gloo")
dist.barrier()
os.environ["WEIGHTLIFT_TIMEOUT"], ended = "1", pathlib.Path("ended")
if dist.get_rank():  # it stays silent until the other has got out of the group, or fails the job
    for _ in range(600):
        time.sleep(0.1)
        if ended.exists():
            os._exit(0)
    os._exit(1)
try:
    weightlift.load_broadcast({"x": torch.ones(1)})
except weightlift.WeightliftError as error:
    dist.destroy_process_group()
    ended.write_text(str(error))
"""


def test_after_a_timeout_the_process_can_end_and_says_how_long_it_waited(tmp_path, child_env):
    (tmp_path / "silent.py").write_text(SILENT_RANK)
    done = torchrun(2, tmp_path, child_env, "silent.py")
    assert done.returncode == 0, done.stderr
    assert re.search(r"after \d+\.\d s of waiting.*WEIGHTLIFT_TIMEOUT from 1", (tmp_path / "ended").read_text())
