import shutil

import pytest

from support.matrix import FULL


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Empty model folders for a real ComfyUI in this process."""
    from support import host

    host.use_folders(tmp_path / "models", monkeypatch)
    yield tmp_path / "models"
    host.comfy.model_management.unload_all_models()
    host.comfy.model_management.interrupt_current_processing(False)
    shutil.rmtree(tmp_path / "models")


@pytest.fixture
def narrow_chroma(monkeypatch):
    """ComfyUI fixes Chroma's widths. Unless the run is a full one, it builds those of the tests' small one."""
    from support import host

    narrow = {"hidden_size": 256, "num_heads": 2, "out_dim": 256, "hidden_dim": 128}

    def detect(*arguments, real=host.comfy.model_detection.detect_unet_config, **options):
        found = real(*arguments, **options)
        return found | narrow if found and found.get("image_model") == "chroma" else found

    if not FULL:
        monkeypatch.setattr(host.comfy.model_detection, "detect_unet_config", detect)
