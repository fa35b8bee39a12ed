"""Loading a recipe into any torch module."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from ..checkpoint import lazy
from ..checkpoint.gguf_tensor import reshaped
from ..checkpoint.mapping import Source
from ..checkpoint.spec import Spec, is_wide_float
from ..common import Progress, WeightliftError, text
from ..common.torch_arguments import check_module
from ..execute.cache import Cache
from ..execute.executor import Executor
from ..execute.storage import store_plan
from ..families import modules_of
from ..families.companions import text_encoder_names
from ..families.gguf_shapes import lacks_only_ones
from ..families.names import unwrapped
from ..families.table import Layout
from ..lora.sidecar import Sidecar
from ..model.gguf_tokenizer import SENTENCEPIECE, TEKKEN
from ..model.pipeline import second_folder_tensors, with_second_folder
from ..model.stored import StoredComponent, missing_error
from ..plan import Step
from ..quant.codec import DATA, SCALE
from ..quant.linear import CastLinear, QuantizedLinear
from ..quant.recognise import codec_for, main_dtype
from ..quant.weight import QuantizedWeight, is_quantized
from .recipe import Recipe, as_recipe

_READ_ONLY = "the weights are read-only views, to spare the commit limit: replace one, and never write to it in place"


def load_into(
    module: nn.Module,
    recipe: Recipe | Source,
    *,
    storage: str = "auto",
    progress: Progress | None = None,
    device: torch.device | str | None = None,
) -> str:
    """Give a module, usually built on the meta device, a recipe's weights, and return the report.

    The weights end up on the CPU, frozen, as views of the files wherever nothing changes them; `device` is
    where the arithmetic runs. A known family's names are converted to the module's. A tensor that is
    missing, left over or of the wrong shape is refused before the module is touched.
    """
    check_module("module", module)
    recipe = as_recipe(recipe)
    model = open_for(module, recipe)
    module = module.get_submodule(model.kept_prefix.removesuffix("."))
    plain = nn.Linear, CastLinear
    linear = frozenset(f"{name}.weight" for name, layer in module.named_modules() if name and type(layer) in plain)
    model = replace(model, linear=linear)
    wide = recipe.dtype or main_dtype(model.tensors)
    # Only linear layers can run quantized.
    dtypes = {
        name: wide
        for name, tensor in model.tensors.items()
        if name not in linear and tensor.spec.dtype.is_floating_point and is_quantized(tensor)
    }
    plan = recipe.plan_model(model, recipe.stack(model), dtypes)
    plan, stored = store_plan(plan, storage, Cache(mmap=recipe.mmap), Executor(device), progress)
    tensors = dict(stored.tensors)
    # size_gb leaves an fp32 model with some of its layers in 16 bits.
    sized = recipe.size_gb or any(step.codec for step in plan.steps)
    mixed = sized and any(step.spec.dtype == torch.float32 for step in plan.steps)
    for step in (step for step in plan.steps if step.name in linear):
        path = step.name.removesuffix(".weight")
        module.get_submodule(path).in_features = step.spec.columns  # type: ignore[assignment]
        if quantized := _quantized_layer(step, tensors):
            parent, _, child = path.rpartition(".")
            module.get_submodule(parent).add_module(child, quantized.train(module.get_submodule(path).training))
        elif mixed and step.spec.dtype.itemsize == 2:
            module.get_submodule(path).__class__ = CastLinear
        if step.sidecars:
            Sidecar(step.sidecars, wide).hook_into(module.get_submodule(path))
    assign(module, tensors)
    read_only = [_READ_ONLY] if any(map(lazy.is_read_only, stored.tensors.values())) else []
    return "\n".join([*plan.notes, *plan.error_lines(stored.errors), *read_only])


def _quantized_layer(step: Step, tensors: dict[str, torch.Tensor]) -> QuantizedLinear | None:
    """Take a quantized weight and its bias out of `tensors`, into a layer. Plain FP8 gets a scale of one."""
    codec = step.codec
    if codec is None and step.spec.dtype.is_floating_point and not is_wide_float(step.spec.dtype):
        codec = codec_for({DATA: step.spec, SCALE: Spec((), torch.float32)}, {})
        tensors[step.part_name(SCALE)] = torch.ones(())
    if codec is None or not codec.decodes:
        return None
    parts = {suffix: tensors.pop(step.part_name(suffix)) for suffix in codec.required}
    return QuantizedLinear(codec, step.spec.shape, parts, tensors.pop(step.part_name("bias"), None))


def open_for(module: nn.Module, recipe: Recipe) -> StoredComponent:
    """A recipe's model in the module's names, checked against the module."""
    names = list(module.state_dict(keep_vars=True))
    weights = recipe.open(unwrap=all(name == unwrapped(name) for name in names))
    if weights.prefix and all(name.startswith(weights.prefix) for name in names):
        weights = replace(weights, kept_prefix=weights.prefix)
        module = module.get_submodule(weights.prefix.removesuffix("."))
    expected = module.state_dict(keep_vars=True)
    if weights.family:
        layout = recipe.layout or _layout_of(module, weights)
        weights = (weights if layout == "diffusers" else with_second_folder(weights, recipe.mmap)).in_layout(layout)
        weights = _without(
            weights, [n for n in (*second_folder_tensors(weights), *weights.buffers) if n not in expected]
        )
    else:  # `bake` gives a text encoder the names and the tokenizer that ComfyUI needs
        own = {theirs: name for name, theirs in text_encoder_names(expected).items() if name not in weights.tensors}
        weights = replace(weights, tensors={own.get(name, name): t for name, t in weights.tensors.items()})
        weights = _without(weights, [name for name in (SENTENCEPIECE, TEKKEN) if name not in expected])
    if weights.checkpoint.is_gguf:
        shapes = {name: tuple(like.shape) for name, like in expected.items() if name in weights.tensors}
        lost = [name for name, shape in shapes.items() if lacks_only_ones(weights.tensors[name].spec.shape, shape)]
        mended = {name: reshaped(weights.tensors[name], shapes[name]) for name in lost}
        weights = replace(weights, tensors={**weights.tensors, **mended})
    given = {name: tensor for name, tensor in weights.tensors.items() if weights.is_kept(name, recipe.keys)}
    if missing := [names[0] for names in _tied(expected) if not any(name in given for name in names)]:
        raise missing_error(weights.label, missing)
    if extra := [name for name in given if name not in expected]:
        raise WeightliftError(
            f"{weights.label} has tensors that the module lacks ({text.some(extra)}). "
            "Build the module from this checkpoint's config, or leave them out with `exclude`."
        )
    for name, tensor in given.items():
        if isinstance(tensor, QuantizedWeight):
            tensor.check_decodes()
        if tensor.spec.shape != expected[name].shape:
            raise WeightliftError(
                f"{tensor.label}: {text.printable(name)} is {text.dims(tensor.spec.shape)}, and the module's is "
                f"{text.dims(expected[name].shape)}. Build the module from this checkpoint's config."
            )
    if empty := [name for name, buffer in module.named_buffers() if buffer.is_meta and name not in expected]:
        raise WeightliftError(
            f"The module has buffers on the meta device that no checkpoint holds ({text.some(empty)}). "
            "Build it with only its parameters there, as accelerate's init_empty_weights does."
        )
    return weights


def _layout_of(module: nn.Module, model: StoredComponent) -> Layout:
    """Where the makers' class and ComfyUI's have the same names for other rows, any third class gets them as stored."""
    assert model.family is not None
    layout, kind = model.family.layout_of(modules_of(module.state_dict(keep_vars=True))), type(module)
    if not model.family.original_class or layout == "diffusers" or kind.__module__.startswith("comfy."):
        return layout
    return "original" if model.family.original_class == kind.__name__ or model.layout == "original" else layout


def _without(model: StoredComponent, names: list[str]) -> StoredComponent:
    """The model without the parts that only ComfyUI has in it."""
    if not (present := [name for name in names if name in model.tensors]):
        return model
    rest = {name: tensor for name, tensor in model.tensors.items() if name not in present}
    return replace(model, tensors=rest).with_notes(f"no part of this module, and left out: {text.some(present)}")


def assign(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Put tensors in a module's place without a copy. Tied weights stay tied unless each has a tensor of its own."""
    for names in _tied(module.state_dict(keep_vars=True)):
        given = {name: nn.Parameter(tensors[name], requires_grad=False) for name in names if name in tensors}
        for name in names if given else ():
            path, _, suffix = name.rpartition(".")
            owner, value = module.get_submodule(path), given.get(name, next(iter(given.values())))
            if suffix in owner._parameters:
                owner._parameters[suffix] = value
            elif suffix in owner._buffers:
                owner._buffers[suffix] = value.data


def _tied(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        groups[id(tensor)].append(name)
    return list(groups.values())
