"""Loading with each rank reading and merging only its own rows."""

from dataclasses import replace

import torch
from torch import nn

from ..checkpoint.mapping import Source
from ..common import Progress, WeightliftError
from ..common.torch_arguments import check_module
from ..execute.cache import key_of
from ..execute.executor import Executor
from ..execute.world import Ranks, World
from ..library.modules import open_for
from ..library.recipe import Recipe, as_recipe
from ..plan import Plan, Step, output_specs
from ..quant.codec import OPTIONS
from .chunks import as_dtensor, as_mesh, own_rows


def load_sharded(
    recipe: Recipe | Source, mesh: Ranks = None, *, into: nn.Module | None = None, progress: Progress | None = None
) -> dict[str, torch.Tensor]:
    """A recipe's tensors as DTensors, sharded by rows over a mesh's last dimension; scalars are replicated.

    With `into`, a module that `fully_shard` has been applied to, they are checked against it and assigned
    to it, and whatever it does not shard is loaded whole.
    """
    mesh = as_mesh(mesh)
    world, rows = World(mesh), mesh.get_group(mesh.ndim - 1)
    with world.together():
        recipe = as_recipe(recipe)
        plan = recipe.plan() if into is None else _plan_into(into, recipe)
    device = world.device if mesh.device_type == "cuda" else torch.device(mesh.device_type)
    plan = Executor(device).measured(plan, progress, world)
    with world.together():
        specs = output_specs(plan.tasks)
    world.check_same(key_of(list(specs.items())), "The recipe")
    expected = into.state_dict(keep_vars=True) if into is not None else {}
    plain = {name for name, tensor in expected.items() if not hasattr(tensor, "placements")}
    whole = plain | {name for name, spec in specs.items() if not spec.shape or name.endswith(f".{OPTIONS}")}
    whole |= {step.part_name(suffix) for step in plan.steps if step.codec for suffix in step.codec.shared}

    def share(task: Step) -> tuple[int, int]:
        return (0, task.spec.rows) if task.name in whole else own_rows(task.spec.rows, rows.rank(), rows.size())

    tensors = {}
    with world.together():
        for result in Executor(device, world.agree if world.size > 1 else None).run(plan.tasks, progress, share):
            for suffix in result.step.codec.swizzled if result.step.codec else ():  # it interleaves all ranks' rows
                world.agree()
                own = result.parts[suffix]  # as bytes, because FP8 does not pickle
                joined = torch.cat(World(rows).exchange(own.view(torch.uint8))).view(own.dtype)
                result = replace(result, parts={**result.parts, suffix: joined})
                whole.add(result.step.part_name(suffix))
            for name, local in result.tensors().items():
                local = local.to(device)
                tensors[name] = (
                    local if name in plain else as_dtensor(local, specs[name].shape, mesh, name not in whole)
                )
    if into is not None:
        _load(into, tensors, expected)
    return tensors


def _plan_into(module: nn.Module, recipe: Recipe) -> Plan:
    check_module("into", module)
    model = open_for(module, recipe)
    plan = recipe.plan_model(model, recipe.stack(model))
    if any(step.codec for step in plan.steps):
        raise WeightliftError(
            f"{model.label}: a module's own layers cannot run quantized weights, and would ignore their scales. "
            "Load a full-precision model, or leave out `into` and use the DTensors yourself."
        )
    return replace(plan, steps=[replace(step, name=model.kept_prefix + step.name) for step in plan.steps])


def _load(module: nn.Module, tensors: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> None:
    """Assign through load_state_dict, whose hooks tell FSDP2 about the new shards. Tied weights stay tied."""
    made = {
        name: nn.Parameter(t, requires_grad=False) if isinstance(expected[name], nn.Parameter) else t
        for name, t in tensors.items()
    }
    by_identity = {id(expected[name]): tensor for name, tensor in made.items()}
    module.load_state_dict({name: made.get(name, by_identity[id(old)]) for name, old in expected.items()}, assign=True)
