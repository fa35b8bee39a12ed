"""The queue as it is on Windows: its log in a code page, its file names, and files that cannot go while in use."""

import re

import graphs
import pytest
import samples
import torch
from comfy_server import JobError, ServerError
from safetensors.torch import load_file

from support import answers, disk, files, served
from support.answers import refused

NAME = "模型"


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A server of its own, whose log is redirected under cp1252, and whose cache is over its limit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONIOENCODING", "cp1252")
        patch.setenv("WEIGHTLIFT_CACHE_GB", "1e-6")
        patch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path_factory.mktemp("cache") / NAME))
        running = served.start(tmp_path_factory.mktemp("narrow"), families=["wan"])
    with running:
        yield running


def save(prefix, **inputs):
    return "WeightliftSaveCheckpoint", {"filename_prefix": prefix, **inputs}


def test_names_that_the_log_cannot_encode_end_no_job_and_no_server(narrow):
    shards = samples.write_shards(narrow.base / "models/diffusion_models" / NAME, served.sample_files("wan")[0], 3)
    shards[1].unlink()
    with refused(r"\u6a21\u578b: shard 2 of 3 is missing", kind=JobError):
        served.latent(narrow, graphs.load(NAME))
    with refused(r"\u6a21\u578b.safetensors", kind=JobError):
        served.latent(narrow, graphs.load("wan"), graphs.stack([(f"{NAME}.safetensors", 1.0)]))
    samples.write_shards(shards[0].parent, served.sample_files("wan")[0], 3)
    found = served.latent(narrow, graphs.load(NAME), graphs.stack(served.rows("wan")), graphs.fp8(storage="disk"))
    assert answers.error(found, served.latent(narrow, served.unet("wan_merged.safetensors"))) < 0.05
    log = narrow.log.read_text(encoding="cp1252")
    assert r"\u6a21\u578b grows to" in log
    assert "Logging error" not in log


@disk.on_windows
@pytest.mark.parametrize("split", ["single file", "by block"])
def test_save_beside_a_saved_model_that_is_mapped(server, split):
    prefix, names = f"diffusion_models/{NAME} {split}", ["wan"]
    for _ in range(2):
        report = server.run(graphs.chain(graphs.load(names[-1]), save(prefix, split=split)))["outputs"]["2"]["text"][0]
        names.append(re.search("(?i)it is output/diffusion_models/(.*?);", report)[1])
        prefix = prefix.upper()
    first, *others = (served.latent(server, graphs.load(name)) for name in names)
    assert ["_00001_" in names[1], "_00002_" in names[2]] == [True, True]
    assert all(answers.alike(other, first) for other in others)


@disk.on_windows
@pytest.mark.parametrize(
    ("prefix", "cause"),
    [("con/wan", "'con'"), ("con.v2", "'con'"), ("wan %date:yyyy%", "no ':'"), ("new /wan", "dot or space")],
)
def test_a_prefix_that_windows_does_not_take(server, prefix, cause):
    before = set(server.base.glob("output/**/*"))
    with refused(prefix, cause, "filename_prefix", kind=JobError):
        server.run(graphs.chain(graphs.load("wan"), save(prefix)))
    assert set(server.base.glob("output/**/*")) == before


@disk.on_windows
def test_a_devices_name_is_a_prefix_like_any_since_a_number_follows(server):
    server.run(graphs.chain(graphs.load("wan"), save("con")))
    answers.assert_same(load_file(server.base / "output" / "con_00001_.safetensors"), served.sample_files("wan")[0])


def test_two_folders_with_one_name_in_two_spellings_give_two_models(server):
    weights = served.sample_files("wan")[0]
    files.save(server.base / "models/diffusion_models/twin.safetensors", weights)
    files.save(server.base / "elsewhere/TWIN.safetensors", {name: 1.5 * t for name, t in weights.items()})
    node = server.call("/object_info/WeightliftLoadShardedCheckpoint").popitem()[1]
    names = [name for name in node["input"]["required"]["checkpoint"][1]["options"] if "twin" in name.lower()]
    one, other = (served.latent(server, graphs.load(name)) for name in names)
    assert not torch.allclose(one, other, atol=0.01)


def test_a_dead_worker_and_a_dead_server_are_errors(narrow):
    """Last, since it ends the server."""
    with refused("thread that runs the jobs has died", "EndWorker", kind=ServerError):
        narrow.run({"1": {"class_type": "EndWorker", "inputs": {}}})
    narrow.stop()
    with refused("does not answer", "Its log ends", kind=ServerError):
        narrow.result("any")
