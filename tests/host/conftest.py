import shutil

import pytest


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Empty model folders for a real ComfyUI in this process."""
    from support import host

    host.use_folders(tmp_path / "models", monkeypatch)
    yield tmp_path / "models"
    host.comfy.model_management.unload_all_models()
    host.comfy.model_management.interrupt_current_processing(False)
    shutil.rmtree(tmp_path / "models")
