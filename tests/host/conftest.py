import os
import shutil

import pytest
import torch

from support.matrix import FULL

NARROW = {
    "chroma": (
        {"num_attention_heads": 2, "approximator_hidden_dim": 128},
        {"hidden_size": 256, "num_heads": 2, "out_dim": 256, "hidden_dim": 128},
    ),
    "qwenimage": ({"num_attention_heads": 2}, {"num_attention_heads": 2}),
    "zimage": ({"dim": 1152, "n_heads": 9, "n_kv_heads": 9}, {"dim": 1152, "n_heads": 9, "n_kv_heads": 9}),
}
"""diffusers' settings and ComfyUI's, for the families whose widths ComfyUI fixes."""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Empty model folders for a real ComfyUI in this process."""
    from support import host

    host.use_folders(tmp_path / "models", monkeypatch)
    yield tmp_path / "models"
    host.comfy.model_management.unload_all_models()
    host.comfy.model_management.interrupt_current_processing(False)
    shutil.rmtree(tmp_path / "models", ignore_errors=os.name == "nt")  # a test's models may still map their files


@pytest.fixture
def narrow(name, monkeypatch):
    """Unless the run is a full one, ComfyUI builds a narrow model of the family `name`. Gives diffusers' settings."""
    from support import host

    theirs, hosts = NARROW.get(None if FULL else name, ({}, {}))

    def detect(tensors, *arguments, real=host.comfy.model_detection.model_config_from_unet, **options):
        clue = {"cap_embedder.1.weight": torch.empty(3840, 32)} if name == "zimage" else {}  # or it is Lumina 2
        config = real(tensors | clue, *arguments, **options)
        config.unet_config.update(hosts)
        return config

    if hosts:
        monkeypatch.setattr(host.comfy.model_detection, "model_config_from_unet", detect)
    return theirs
