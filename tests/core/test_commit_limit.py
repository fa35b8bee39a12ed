"""Windows charges every copy-on-write mapping to its commit limit. RLIMIT_DATA does the same on Linux."""

import subprocess
import sys

import pytest
import torch

from support import answers, files, toy
from weightlift import Checkpoint, load_into, offload_blocks
from weightlift.loaders.checkpoint import lazy
from weightlift.loaders.common import memory

LIMITED = """
import psutil, resource, sys, torch
from pathlib import Path
import samples, weightlift
from support import files, toy

def limit():
    torch.ones(512, 512) @ torch.ones(512, 512)  # torch's threads belong to the process's own
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 600_000_000, -1))

def write(folder, shapes):
    assert sum(torch.Size(shape).numel() for shape in shapes.values()) > 500_000_000
    names, total = list(shapes), int(sys.argv[1])
    for n in range(total):
        own = names[n * len(names) // total : (n + 1) * len(names) // total]
        files.write_hollow(folder / samples.shard_name(n + 1, total), {name: shapes[name] for name in own})
"""
LIBRARY = """
size = {"width": 1024, "depth": 60}
write(Path("toy"), toy.shapes(**size))
files.save(Path("lora.safetensors"), toy.lora(part="blocks.1", **size))
limit()
for loras, format in (([], None), (["lora.safetensors"], "fp8_e4m3fn")):
    model = toy.empty(**size)
    assert "read-only views" in weightlift.load_into(model, weightlift.Recipe("toy", loras, format))
    with weightlift.offload_blocks(model, "cpu", resident_blocks=1, source="disk"):
        assert model(toy.inputs().bfloat16()).isfinite().all()
    del model
assert weightlift.Checkpoint("toy")["blocks.7.up.weight"].add_(1).all()
"""
NODES = """
import pytest
from support import host
host.use_folders(Path("models"), pytest.MonkeyPatch())
shapes = samples.shapes_of("wan", dim=1024, num_heads=8, ffn_dim=4096, num_layers=30)
write(Path("models/diffusion_models/wan"), shapes)
lora = host.put("loras", "a.safetensors", samples.random_lora(shapes, samples.block_linears(shapes), 4, 0))
host.sample(host.stock(samples.random_weights(samples.shapes_of("wan"))))
limit()
model, _, _, report = host.call("LoadShardedCheckpoint", "wan")
assert "straight from the files" in report, report
for ready in (model, host.fp8(host.stack(model, (lora, 1.0)))):
    assert host.sample(host.offload(ready, source="disk"), steps=1).isfinite().all()
    host.comfy.model_management.unload_all_models()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
@pytest.mark.parametrize(("script", "shards"), [(LIBRARY, 1), (NODES, 12)], ids=["library", "nodes"])
def test_a_model_of_1_gb_streams_from_disk_within_600_mb(tmp_path, child_env, script, shards):
    env = child_env | {"WEIGHTLIFT_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", LIMITED + script, str(shards)]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_views_are_writable_while_that_is_cheap_and_a_checkpoints_always(tmp_path, monkeypatch):
    path = files.save(tmp_path / "toy.safetensors", toy.weights())
    for times, read_only in ((5, False), (3, True)):
        monkeypatch.setattr(memory, "free_commit", lambda: times * path.stat().st_size)  # noqa: B023
        model = toy.empty()
        load_into(model, path)
        assert lazy.is_read_only(model.head.weight) == read_only
        assert Checkpoint(path)["head.weight"].zero_().count_nonzero() == 0
    answers.assert_same(Checkpoint(path), toy.weights())


def test_a_block_that_writes_into_a_read_only_view_gets_a_copy(tmp_path, monkeypatch):
    def raise_bias(layer, _):
        layer.bias.add_(1)

    monkeypatch.setattr(memory, "free_commit", lambda: 1000)
    model, plain = toy.empty(), toy.holding(toy.weights())
    load_into(model, files.save(tmp_path / "toy.safetensors", toy.weights()))
    for own in (model, plain):
        own.blocks[1].up.register_forward_pre_hook(raise_bias)
    with offload_blocks(model, "cpu", resident_blocks=0, source="disk"):
        assert all(torch.equal(model(toy.inputs()), plain(toy.inputs())) for _ in range(3))
