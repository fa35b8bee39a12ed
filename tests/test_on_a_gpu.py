"""The tests in tests/gpu, on the simulated GPU, in each of ComfyUI's VRAM modes."""

import gpu_check
import pytest
import torch
from in_process import VRAM_FLAGS


@pytest.mark.parametrize("mode", VRAM_FLAGS)
def test_on_the_simulated_gpu(tmp_path, mode):
    if torch.version.cuda is None or not hasattr(torch._C, "_construct_CUDA_Tensor_From_Storage_And_Metadata"):
        pytest.skip("the simulated GPU needs a CUDA build of torch")
    with (tmp_path / "log").open("wb") as log:
        status = gpu_check.run_tests("simulated", mode, log)
    assert status == 0, (tmp_path / "log").read_text(errors="replace")[-20_000:]
