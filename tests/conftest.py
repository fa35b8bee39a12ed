import gc
import os
import sys
from pathlib import Path

import pytest
from comfy_server import install_pack
from environment import ROOT, import_pack
from hypothesis import HealthCheck, settings

from support import matrix
from support.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

# The root's `nodes` would shadow ComfyUI's, so the root is imported as a package and kept off the path.
sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != ROOT]
import_pack()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items[:] = matrix.without_repeats(items)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch, diffusers and ComfyUI
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def child_env(tmp_path_factory):
    """The environment for a child process that imports weightlift and the tests' support."""
    install_pack(base := tmp_path_factory.mktemp("path"))
    folder = base / "custom_nodes"
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT / "tests", ROOT / "scripts")))}


def trained(repository):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "spiece.model"]))
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")


@pytest.fixture(scope="session")
def flan_t5():
    return trained("google/flan-t5-base")


@pytest.fixture(scope="session")
def t5_base():
    return trained("google-t5/t5-base")


@pytest.fixture(scope="session")
def smollm():
    return trained("HuggingFaceTB/SmolLM2-135M")
