"""These tests change torch and ComfyUI for good, so tests/test_on_a_gpu.py starts a process for each VRAM mode."""

import gc
import os
import shutil

import pytest

from support import matrix

DEVICE = os.environ.get("WEIGHTLIFT_TEST_GPU")
DIFFER_BY_MODE = {
    "classic": (
        "test_loading",
        "test_offload",
        "test_lora_cost",
        "test_other_packs",
        "test_schedules",
        "test_readers",
        "test_gguf",
        "test_interruptions",
    ),
    "high": ("test_loading", "test_offload"),
}
collect_ignore_glob = [] if DEVICE else ["test_*.py"]

if DEVICE == "simulated":
    from support import simulated_gpu

    simulated_gpu.install()
if DEVICE:
    from in_process import import_comfyui

    import_comfyui(os.environ["WEIGHTLIFT_TEST_VRAM"])


def pytest_collection_modifyitems(config, items):
    """A test runs in the modes that its `vram` mark names, or in all. `counted` ones need the simulator.

    Dynamic VRAM is the default, so the other modes repeat few of its cases, unless the run is a full one.
    """
    if not DEVICE:
        return
    marks = [item.get_closest_marker("vram") for item in items]
    mode = os.environ["WEIGHTLIFT_TEST_VRAM"]
    items[:] = [item for item, mark in zip(items, marks, strict=True) if not mark or mode in mark.args]
    if mode != "dynamic" and DEVICE == "simulated" and not matrix.FULL:
        shared = [item for item in items if "dynamic" in getattr(item.get_closest_marker("vram"), "args", ["dynamic"])]
        kept = [item for item in shared if item.path.stem in DIFFER_BY_MODE[mode]]
        firsts = {(item.path, item.originalname): item for item in reversed(kept)}.values()
        dropped = set(shared) - set(firsts if mode == "high" else matrix.each_value_once(kept))
        items[:] = [item for item in items if item not in dropped]
    for item in items:
        if DEVICE != "simulated" and item.get_closest_marker("counted"):
            item.add_marker(pytest.mark.skip(reason="a real GPU does not count waits, bytes and pins"))


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Empty model folders, and a card with nothing on it. No test may leave a race."""
    from support import host
    from support.simulated_gpu import card

    host.use_folders(tmp_path / "models", monkeypatch)
    card.take_counts()
    yield tmp_path / "models"
    host.comfy.model_management.unload_all_models()
    host.comfy.model_management.interrupt_current_processing(False)
    gc.collect()
    shutil.rmtree(tmp_path / "models", ignore_errors=os.name == "nt")
    races, card.races = card.races, []
    assert not races


@pytest.fixture(scope="session")
def gpu_server(tmp_path_factory):
    """A real server, which starts as a user's does: with dynamic VRAM."""
    from support import served, simulated_gpu

    launcher = [os.path.dirname(simulated_gpu.__file__)] if DEVICE == "simulated" else []
    flags = ["--use-pytorch-cross-attention"]
    with served.start(tmp_path_factory.mktemp("comfyui"), flags=flags, families=(), launcher=launcher) as running:
        assert "DynamicVRAM support detected and enabled" in running.log.read_text()
        yield running
    shutil.rmtree(running.base / "models")
