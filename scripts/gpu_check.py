"""Run the GPU tests in each of ComfyUI's VRAM modes, then the GPU benchmark, on a real GPU with this Python.

It needs ComfyUI's requirements, pytest and hypothesis, and a ComfyUI in COMFYUI_DIR or from `dev.py`.
"""

import os
import subprocess
import sys
from typing import BinaryIO

import torch
from environment import ROOT
from in_process import VRAM_FLAGS

_PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")


def run_tests(device: str, mode: str, log: BinaryIO | None = None) -> int:
    """tests/gpu in a process of its own, on a `real` or the `simulated` device."""
    env = os.environ | {"WEIGHTLIFT_TEST_GPU": device, "WEIGHTLIFT_TEST_VRAM": mode}
    if device == "simulated":
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.call([*_PYTEST, "tests/gpu"], cwd=ROOT, env=env, stdout=log, stderr=subprocess.STDOUT)


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. `python scripts/dev.py test` runs the same tests on a simulated one.")
    failures = [run_tests("real", mode) for mode in VRAM_FLAGS]
    failures.append(subprocess.call([sys.executable, str(ROOT / "benchmarks" / "run.py"), "on_gpu", *sys.argv[1:]]))
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())
