"""A CUDA device simulated on the CPU, on which a real ComfyUI runs, dynamic VRAM included.

Tensors are real `torch.Tensor`s of device `cuda:0` over host memory, and every kernel computes on the CPU at once.
What a GPU would do later is tracked by vector clocks, so a missing wait shows as a race or as NaN. It counts waits,
bytes and memory, and throws where the quantized kernels would. It shows nothing about speed, those kernels'
arithmetic, the allocator, Windows or the real comfy-aimdo.

`install` changes torch for good and must come before ComfyUI is imported, so it needs a process of its own, and a
CUDA build of torch.
"""

import os

from .state import card

__all__ = ["card", "install"]


def install():
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # comfy-kitchen's kernels are really called, and must not launch

    import torch._dynamo  # noqa: F401 - it lists torch.cuda's functions on import, and must see the real ones

    from . import kernels, runtime

    kernels.install()
    runtime.install()

    from . import aimdo, kitchen

    aimdo.install()
    kitchen.install()
