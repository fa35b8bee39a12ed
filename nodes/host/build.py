"""A stock MODEL whose weights are views of the files, checked against the model that the host builds."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch.overrides import TorchFunctionMode

from ...loaders import text
from ...loaders.checkpoint.spec import is_wide_float
from ...loaders.job import Job, plan_jobs
from ...loaders.progress import Progress
from ...loaders.quant.stored import QuantizedWeight, is_rescaled
from ...loaders.recipe import job_notes
from ...loaders.storage import run_to
from ...loaders.weights import Weights
from . import session, views
from .alignment import align_at_use
from .derive import allow_deep_clones
from .detect import Detected, asking, detect_diffusers, detect_native
from .fill import check_unused, fill
from .layers import multiply_exactly

WIDENED = "weightlift_widened"
"""An attachment: how many of the model's layers were quantized in its files."""

_LARGE_VALUES = 1 << 16


@dataclass(frozen=True)
class Built:
    patcher: Any
    unused: list[str]
    notes: list[str]


def build_model(weights: Weights, dtype: torch.dtype | None, progress: Progress) -> Built:
    """`weights` is under ComfyUI's names where its family has a table."""
    device = comfy.model_management.get_torch_device()
    for tensor in weights.tensors.values():
        if isinstance(tensor, QuantizedWeight):
            session.require_format(
                tensor.format.host_name if tensor.format else str(tensor.options.get("format")), weights.label
            )
    jobs = [
        job for name, tensor in weights.tensors.items() for job in plan_jobs(name, tensor, dtype=_dtype(tensor, dtype))
    ]
    detected = detect_native(
        read_tensors(jobs, weights, views.is_dynamic(device), progress), weights.metadata, weights.label
    )
    if detected is None:
        # The host's maps would drop scales, and they write to the tensors that they are given.
        jobs = [Job(name, tensor, dtype=_dtype(tensor, dtype)) for name, tensor in weights.tensors.items()]
        detected = detect_diffusers(read_tensors(jobs, weights, False, progress), weights.label)
    stored, compute = _choose_dtypes(detected, dtype, device)
    markers = {name: tensor.load() for name, tensor in weights.others.items() if tensor.spec.nbytes <= 64}
    with _Unallocated():
        prefixed = {weights.prefix + name: tensor for name, tensor in detected.tensors.items()}
        model = asking(weights.label, detected.config.get_model, prefixed | markers, weights.prefix)
    given = detected.config.process_unet_state_dict(detected.tensors)
    unused = detected.unused + fill(model.diffusion_model, given, stored, compute, weights.label)
    check_unused(unused, model.diffusion_model, weights)

    if device.type == "cpu":
        align_at_use(model.diffusion_model, compute)
    patcher = comfy.model_patcher.CoreModelPatcher(model, device, comfy.model_management.unet_offload_device())
    allow_deep_clones(patcher)
    multiply_exactly(patcher)
    patcher.set_attachments(WIDENED, sum(is_rescaled(job.source) for job in jobs))
    copied = sum(job.spec.nbytes for job in jobs if not job.is_view)
    how = "views of the files" if session.use_mmap() else "read into RAM"
    notes = [
        f"{type(detected.config).__name__}, computing in {text.dtype_name(compute)}; weights are {how}"
        + (f", except {text.size(copied)} that were converted" if copied else "")
    ]
    if stored.itemsize > compute.itemsize:
        notes.append("set weight_dtype to bf16 or fp16 to halve the memory that it takes on the device")
    return Built(patcher, unused, notes + job_notes(jobs))


def read_tensors(jobs: list[Job], weights: Weights, dynamic: bool, progress: Progress) -> dict[str, torch.Tensor]:
    tensors = run_to("auto" if session.use_mmap() else "ram", jobs, session.cache(), "cpu", progress).tensors
    return views.reopened_by_host(tensors, weights.checkpoint) if dynamic else tensors


def _dtype(tensor: Any, asked: torch.dtype | None) -> torch.dtype | None:
    """Applying scales gives values that the file's dtype cannot hold, so they stay exact where the host is."""
    exact = is_rescaled(tensor) and asked is None and comfy.model_management.unet_dtype() == torch.float32
    return torch.float32 if exact else asked


def _choose_dtypes(
    detected: Detected, asked: torch.dtype | None, device: torch.device
) -> tuple[torch.dtype, torch.dtype]:
    """Compute in the dtype that stock would, but keep the files' own and cast at use."""
    config, management = detected.config, comfy.model_management
    supported, quantized = list(config.supported_inference_dtypes), config.quant_config is not None
    counts: Counter[torch.dtype] = Counter()
    for tensor in detected.tensors.values():
        if is_wide_float(tensor.dtype) or (tensor.dtype.is_floating_point and not quantized):
            counts[tensor.dtype] += tensor.numel()
    stored = counts.most_common(1)[0][0] if counts else torch.float32
    values = sum(tensor.numel() for tensor in detected.tensors.values())
    stock = asked or management.unet_dtype(device, values, supported, None if quantized else stored)
    compute = management.unet_manual_cast(None if quantized else stock, device, supported) or stock
    config.set_inference_dtype(stored, None if stored == compute and not quantized else compute)
    return stored, compute


class _Unallocated(TorchFunctionMode):
    """Builds large empty parameters on the meta device: Windows charges for memory that is never touched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and args:
            shape = args[0] if isinstance(args[0], (tuple, list)) else args
            if math.prod(shape) >= _LARGE_VALUES:
                kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **(kwargs or {}))
