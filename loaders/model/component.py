"""What the planner takes: a diffusion model or a text encoder, from files or from a running application."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..checkpoint.filters import KeyFilter
from ..checkpoint.lazy import LazyTensor
from ..families import detect, modules_of
from ..families.blocks import block_of
from ..families.precision import is_precise
from ..families.table import Family, Layout


@dataclass(frozen=True)
class Component:
    label: str
    tensors: Mapping[str, LazyTensor]
    """A quantized weight is one entry."""
    family: Family | None = None
    layout: Layout = "original"
    linear: frozenset[str] | None = field(default=None, kw_only=True)
    """The weights of its linear layers, where there is a module to ask."""

    never_quantized: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The weights that the result's reader would misread if they were quantized, each with the reason."""
    kept_prefix: str = field(default="", kw_only=True)
    """One that its names get back in the result, so that a filter may have it too."""

    @staticmethod
    def detected(label: str, tensors: Mapping[str, LazyTensor], linear: frozenset[str] | None = None) -> "Component":
        family = detect(tensors)
        layout = family.layout_of(modules_of(tensors)) if family else "original"
        return Component(label, tensors, family, layout, linear=linear)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.spec.shape for name, tensor in self.tensors.items()}

    def is_kept(self, name: str, keys: KeyFilter) -> bool:
        return keys.keeps(name, self.kept_prefix + name)

    @cached_property
    def buffers(self) -> frozenset[str]:
        """Tables that the model needs in the dtype that they have, whatever its weights'."""
        return frozenset(mapping.comfy for mapping in (self.family.mappings if self.family else ()) if mapping.computed)

    def linear_weights(self) -> list[str]:
        """Without a module to ask, every matrix is taken for one."""
        if self.linear is not None:
            return [name for name in self.tensors if name in self.linear]
        return [name for name, t in self.tensors.items() if name.endswith(".weight") and len(t.spec.shape) == 2]

    def layers_to_quantize(self, keys: KeyFilter) -> list[str]:
        """The default layers, or those that `include` names in their place; less those that `exclude` names."""
        kept = (name for name in self.linear_weights() if keys.keeps(*layer_spellings(name), self.kept_prefix + name))
        return [n for n in kept if keys.include or (block_of(n) and not is_precise(n, self.family, self.layout))]


def layer_spellings(name: str) -> tuple[str, ...]:
    """The names by which a filter may mean a weight."""
    return name, name.removesuffix(".weight"), f"diffusion_model.{name}"
