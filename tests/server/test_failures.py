"""Bad input through the queue: one error that names the file, and the next job runs normally."""

import os
import time

import graphs
import pytest
import samples
import torch
from comfy_server import JobError
from graphs import fp8, load, offload, stack

from support import answers, files, served
from support.served import four_nodes, latent


@pytest.fixture
def fails(server):
    expected = latent(server, *four_nodes("wan"))

    def check(graph, *parts):
        with answers.refused(*parts, kind=JobError):
            server.run(graph if isinstance(graph, dict) else graphs.sampled(*graph))
        assert torch.equal(latent(server, *four_nodes("wan")), expected)

    return check


@pytest.fixture
def shards(server, request):
    folder = server.base / "models" / "diffusion_models" / request.node.name.replace("[", "_").strip("]")
    return samples.write_shards(folder, served.sample_files("wan")[0], 3)


def test_missing_shard(fails, shards):
    shards[1].unlink()
    fails([load(shards[0].parent.name)], "shard 2 of 3 is missing", shards[1].name, "Download")


def test_shard_cut_off_after_it_was_loaded(server, fails, shards):
    latent(server, load(shards[0].parent.name))
    size = shards[2].stat().st_size
    files.cut(shards[2], 12345)
    if os.name == "nt" and shards[2].stat().st_size == size:
        pytest.skip("Windows does not cut a shard that a loaded model maps")
    fails([load(shards[0].parent.name)], shards[2].name, "12,345 bytes", "Download it again")


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_tensor(fails, shards, indexed):
    tensors = files.read(shards[1])
    name = next(name for name in tensors if name.endswith("ffn.0.bias"))
    files.save(shards[1], {key: tensor for key, tensor in tensors.items() if key != name})
    if not indexed:
        next(shards[0].parent.glob("*.json")).unlink()
    fails([load(shards[0].parent.name)], name, shards[0].parent.name, "missing")


def test_lora_that_matches_nothing(fails):
    fails([load("wan"), stack([("flux_0.safetensors", 1.0)])], "flux_0.safetensors", "matches nothing", "made for Flux")


def test_lora_with_wrong_shapes(server, fails):
    shapes = samples.shapes_of("wan-1.3b", num_layers=1)
    files.save(
        server.base / "models" / "loras" / "wide.safetensors",
        samples.random_lora(shapes, samples.block_linears(shapes), 2, 0),
    )
    fails([load("wan"), stack([("wide.safetensors", 1.0)])], "wide.safetensors", "wrong shape", "Wan 1.3B")


@pytest.mark.parametrize(
    "name", ["../loras/wan_0.safetensors", "/etc/hostname", "C:\\models\\x.safetensors", "wan/../../x"]
)
def test_inputs_stay_inside_the_folders(fails, name):
    fails([load(name)], "outside the model folders")
    fails([load("wan"), stack([(name, 1.0)], loras=1)], "outside the model folders")
    fails(
        graphs.chain(load("wan"), ("WeightliftSaveCheckpoint", {"filename_prefix": name})), "outside the output folder"
    )


def test_row_counts_from_the_api(server, fails):
    rows = served.rows("wan")
    assert torch.equal(latent(server, load("wan"), stack(rows, loras=3)), latent(server, load("wan"), stack(rows)))
    fails([load("wan"), stack(rows, loras="2")], "wan_2.safetensors", "past the count")
    fails([load("wan"), stack(rows, loras="17")], 'from "0" to "16"')
    sixteen = latent(server, load("wan"), stack([("wan_0.safetensors", 1 / 16)] * 16))
    assert (sixteen - latent(server, load("wan"), stack(rows[:1]))).abs().max() < 1e-4


def test_second_offloader_and_small_budget(fails):
    fails([load("wan"), offload(), offload()], "already offloaded")
    fails([load("wan"), offload(), fp8()], "Put Block Offload Loader after")
    fails([load("wan"), offload(budget_gb=0.001)], "too small", "the least that would do is 0.00")


@pytest.mark.parametrize("where", ["merge", "block"])
def test_cancel(server, tmp_path, where):
    flag = tmp_path / "stalled"
    stall, steps = ("Stall", {"flag": str(flag), "where": where}), four_nodes("wan")
    expected = latent(server, *steps)
    steps.insert(2 if where == "merge" else 4, stall)
    job = server.submit(graphs.sampled(*steps))
    while not flag.exists():
        assert not server.call(f"/history/{job}")
        time.sleep(0.01)
    server.call("/interrupt", {})
    with answers.refused("WeightliftFp8Optimize" if where == "merge" else "KSampler", "interrupted", kind=JobError):
        server.result(job)
    assert torch.equal(latent(server, *steps), expected)


def test_cache_file_damaged_while_its_model_is_cached(server):
    steps = [*four_nodes("wan")[:2], fp8(storage="disk", format="int8"), offload(resident_blocks=0, source="disk")]
    expected = latent(server, *steps)
    for path in (server.base / "models" / "weightlift_cache").glob("*.weightlift"):
        files.cut(path, path.stat().st_size // 2)
    graph = graphs.sampled(*steps)
    graph["sampler"]["inputs"]["cfg"] += 1e-12
    history = server.run(graph)
    assert "new cache file" in history["outputs"]["3"]["text"][0]
    assert torch.equal(served.latent_of(server, history), expected)


def test_dropdown_lists_each_set_once_and_refreshes(server):
    def listed():
        node = server.call("/object_info/WeightliftLoadShardedCheckpoint").popitem()[1]
        return node["input"]["required"]["checkpoint"][1]["options"]

    assert [name for name in listed() if name.startswith("flux/")] == [f"flux/{samples.shard_name(1, 3)}"]
    samples.write_shards(server.base / "elsewhere" / "new", served.sample_files("wan")[0], 2)
    assert [name for name in listed() if name.startswith("new/")] == [f"new/{samples.shard_name(1, 2)}"]
    expected = latent(server, load("wan"))
    for name in (f"new/{samples.shard_name(2, 2)}", "new/diffusion_pytorch_model.safetensors.index.json", "new"):
        assert answers.alike(latent(server, load(name)), expected)
