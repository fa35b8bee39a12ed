"""Downloads from a Hub that misbehaves, with the newest huggingface_hub and the oldest that ComfyUI allows."""

import os
import subprocess
import sys

import huggingface_hub
import pytest
import samples
from environment import OLDEST_HUB, ROOT, oldest_hub_dir
from filelock import FileLock

from support import toy
from support.answers import assert_same, refused
from support.hub import serving, tag_of
from weightlift import Checkpoint
from weightlift.loaders.checkpoint import download, hub_errors

WEIGHTS, NEWER = toy.weights(), {name: tensor + 1 for name, tensor in toy.weights().items()}
FIRST, SECOND = (f"transformer/{samples.shard_name(number, 3)}" for number in (1, 2))
INDEX = "transformer/diffusion_pytorch_model.safetensors.index.json"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A repository with weights only in `transformer`, and no pipeline's index."""
    monkeypatch.setattr(hub_errors, "_PAUSES", (0, 0))
    with serving(tmp_path, monkeypatch) as running:
        publish(running, WEIGHTS)
        yield running


def publish(site, weights):
    samples.write_shards(site.root / "owner" / "model" / "transformer", weights, 3)


def fail(site, step, fault, name=None, times=10**6):
    faults = iter([fault] * min(times, 100))
    site.fault = lambda *request: next(faults, None) if request[0] == step and name in (None, request[1]) else None


@pytest.mark.parametrize("detailed", [True, False])
@pytest.mark.parametrize("name", [SECOND, INDEX])
def test_wrong_bytes_are_never_kept(site, tmp_path, name, detailed):
    site.detailed = detailed
    fail(site, "send", lambda body: body[:-1100] + body[-1100:-100].replace(b"1", b"2") + body[-100:], name)
    with refused("owner/model", name, "damaged on its way"):
        Checkpoint("owner/model")
    assert list(tmp_path.glob(f"hub/*/blobs/{tag_of(name, (site.root / 'owner/model' / name).read_bytes())}*")) == []
    fail(site, "send", None)
    assert_same(Checkpoint("owner/model"), WEIGHTS)


def test_huggingface_hub_takes_what_was_downloaded_as_its_own(site, tmp_path):
    found = Checkpoint("owner/model")
    theirs = huggingface_hub.hf_hub_download("owner/model", FIRST, cache_dir=tmp_path / "hub", local_files_only=True)
    assert os.path.samefile(theirs, found.files[0])
    scanned = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    assert (scanned.warnings, [repository.nb_files for repository in scanned.repos]) == ([], [4])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((429,), "rate limit"),
        ((503,), "error 503"),
        ((403, "GatedRepo"), "gated"),
        ((404, "RepoNotFound"), "not found"),
    ],
)
@pytest.mark.parametrize("step", ["list", "resolve"])
def test_a_whole_copy_in_the_cache_loads_whatever_the_hub_says(site, step, fault, cause):
    assert Checkpoint("owner/model").notes == []
    publish(site, NEWER)
    fail(site, step, fault)
    found = Checkpoint("owner/model")
    assert_same(found, WEIGHTS)
    assert (cause in found.notes[0] or "(404)" in found.notes[0]) and "the copy in the Hub cache" in found.notes[0]


def test_a_change_in_the_middle_of_a_download_is_left_for_the_next(site):
    site.fault = lambda *request: publish(site, NEWER) and None if request == ("send", FIRST) else None
    assert_same(Checkpoint("owner/model"), WEIGHTS)
    assert_same(Checkpoint("owner/model"), NEWER)


@pytest.mark.parametrize("by", ["us", "huggingface_hub"])
def test_after_a_cancelled_update_the_last_whole_snapshot_loads_offline(site, tmp_path, by):
    Checkpoint("owner/model")
    publish(site, NEWER)
    if by == "us":
        with pytest.raises(ZeroDivisionError):
            Checkpoint("owner/model", progress=lambda done, total: 1 / (4 * done < 3 * total))
    else:
        huggingface_hub.hf_hub_download("owner/model", FIRST, cache_dir=tmp_path / "hub")
    assert len(list(tmp_path.glob("hub/*/snapshots/*"))) == 2
    site.shutdown()
    site.server_close()
    found = Checkpoint("owner/model")
    assert_same(found, WEIGHTS)
    assert "cannot be reached" in found.notes[0]


@pytest.mark.parametrize(
    ("step", "status", "cause"),
    [
        ("list", 429, "rate limit (429)"),
        ("list", 500, "server error 500"),
        ("resolve", 429, "rate limit (429)"),
        ("send", 403, "its download was refused (403)"),
        ("send", 500, "server error 500"),
    ],
)
def test_a_failure_is_tried_again_and_then_named(site, step, status, cause):
    fail(site, step, (status,))
    with refused("owner/model", cause):
        Checkpoint("owner/model")
    fail(site, step, (status,), times=1)
    assert_same(Checkpoint("owner/model"), WEIGHTS)


def test_a_connection_that_keeps_dropping_gets_there(site, monkeypatch):
    monkeypatch.setattr(download, "_CHUNK_BYTES", 1000)
    fail(site, "send", lambda body: body[:8000])
    assert_same(Checkpoint("owner/model"), WEIGHTS)
    assert site.sent.count(FIRST) > 4


def test_a_file_that_is_too_large_for_one_answer_comes_in_ranges(site, monkeypatch):
    site.largest_answer = 50_000  # for 50 GB
    with refused("owner/model", "400"):
        Checkpoint("owner/model")
    monkeypatch.setattr(download, "_LARGEST_REQUEST", 10_000)
    assert_same(Checkpoint("owner/model"), WEIGHTS)


def test_cancel_ends_the_wait_for_another_download(site, tmp_path):
    tag, calls = tag_of(FIRST, (site.root / "owner/model" / FIRST).read_bytes()), []
    with FileLock(tmp_path / "hub/.locks/models--owner--model" / f"{tag}.lock"), pytest.raises(ZeroDivisionError):
        Checkpoint("owner/model", progress=lambda *call: (calls.append(call), 1 / (calls.count(call) < 4)))
    assert FIRST not in site.sent


@pytest.mark.slow
def test_all_that_holds_with_the_oldest_hub_and_hf_transfer(child_env):
    if not oldest_hub_dir().is_dir():
        pytest.skip("scripts/dev.py installs the oldest huggingface_hub")
    env = child_env | {"PYTHONPATH": str(oldest_hub_dir()), "HF_HUB_ENABLE_HF_TRANSFER": "1"}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newest has a plugin
    run = f"import huggingface_hub as h, pytest, sys; assert h.__version__ == '{OLDEST_HUB}'; sys.exit(pytest.main())"
    command = [sys.executable, "-P", "-c", run, __file__, "-m", "not slow"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]


@pytest.mark.parametrize("detailed", [True, False])
@pytest.mark.parametrize("name", [SECOND, INDEX])
@pytest.mark.parametrize("damage", ["cut off", "its blob alone, cut off", "zeros"])
def test_a_damaged_file_in_the_cache_is_fetched_again(site, name, detailed, damage):
    site.detailed = detailed
    path = Checkpoint("owner/model", mmap=False).files[0].parents[1] / name
    blob, content = path.resolve(), path.read_bytes()
    blob.write_bytes(bytes(len(content)) if damage == "zeros" else content[:-9])
    if "blob" in damage:
        path.unlink()
    assert_same(Checkpoint("owner/model"), WEIGHTS)
    assert path.read_bytes() == content
