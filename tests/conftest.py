import importlib.util
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).resolve().parent.parent

# The root's `nodes` would shadow ComfyUI's, so the root is imported as a package and kept off the path.
sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != ROOT]
_spec = importlib.util.spec_from_file_location(
    "weightlift", ROOT / "__init__.py", submodule_search_locations=[str(ROOT)]
)
sys.modules["weightlift"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["weightlift"])

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def child_env(tmp_path_factory):
    """The environment for a child process that imports weightlift and the tests' support."""
    folder = tmp_path_factory.mktemp("path")
    (folder / "weightlift").symlink_to(ROOT, target_is_directory=True)
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT / "tests", ROOT / "scripts")))}


@pytest.fixture(scope="session")
def flan_t5():
    """google/flan-t5-base, for trained weights."""
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download("google/flan-t5-base", allow_patterns=["*.json", "*.safetensors", "spiece.model"])
        )
    except Exception as error:
        pytest.skip(f"google/flan-t5-base cannot be downloaded: {type(error).__name__}")
