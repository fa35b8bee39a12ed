"""Which of ComfyUI's formats each quantized layer of a GGUF goes to. It works from the header alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from ..checkpoint.filters import KeyFilter
from ..checkpoint.gguf_tensor import is_gguf_quantized, stored_size
from ..common import text
from ..common.knapsack import Option, best_levels
from ..families.companions import unquantized_encoder
from ..families.precision import is_measured_by_host
from ..quant import NARROW, UNPACKED
from ..quant.codec import Codec
from ..quant.error import FORMAT_DB
from ..quant.gguf_error import added_db, stored_db
from .component import Component, layer_spellings
from .host import Host
from .selection import nearest_fitting
from .single_file import never_quantized

MOST_ADDED_DB = 1.5
# ComfyUI reads the tables without a call, and renames an output head without its scales.
_READ_RAW = re.compile(r"relative_attention_bias|pos_embed|position_embedding|^lm_head\.")


def convert_layers(
    component: Component, shapes: Mapping[str, tuple[int, ...]], host: Host, keys: KeyFilter | None = None
) -> tuple[dict[str, Codec], list[str]]:
    """The codec of each weight to convert, and notes. `shapes` are the weights' once their LoRAs are merged."""
    tensors = component.tensors
    if not any(map(is_gguf_quantized, tensors.values())):
        return {}, []
    names = [name for name in _convertible(component, shapes) if not keys or keys.keeps(*layer_spellings(name))]
    ladders = _ladders(component, {name: shapes[name] for name in names}, host.formats)
    stored, chosen = sum(map(stored_size, tensors.values())), {name: own[-1] for name, own in ladders.items()}

    def size(codecs: Mapping[str, Codec]) -> int:
        return sum(codecs[n].nbytes(shapes[n]) if n in codecs else tensor.spec.nbytes for n, tensor in tensors.items())

    notes, exact = [], size(chosen)
    if stored <= host.room < exact:
        floor = {name: own[0] for name, own in ladders.items()}
        if (spare := host.room - size(floor)) >= 0:
            chosen = _raised(component, shapes, ladders, spare)
            notes.append(f"some layers have fewer bits, so that it fits your card, as {text.size(exact)} would not")
        else:
            notes.append("the GGUF would fit your card, and no mix of these formats does, so a part is offloaded")
    if not host.is_known:
        later = {name: own[-1] for name, own in _ladders(component, {n: shapes[n] for n in names}, NARROW).items()}
        if size(later) < 0.95 * exact:
            best = Counter(codec for codec in later.values() if codec.bits < 8).most_common(1)[0][0]
            notes.append(
                f"the loader makes {text.size(size(later))} of it in ComfyUI {best.host_version}, with {best.name}"
            )
    counts = Counter(codec.name for codec in chosen.values())
    made = ", ".join(f"{text.count(layers, 'layer')} to {name}" for name, layers in counts.most_common())
    sizes = f"{text.size(stored)} as GGUF -> {text.size(size(chosen))}: {made or 'every layer is in 16 bits'}"
    return chosen, [sizes, *notes]


def _ladders(
    component: Component, shapes: Mapping[str, tuple[int, ...]], formats: Iterable[Codec]
) -> dict[str, list[Codec]]:
    """Each layer's codecs, from the narrowest to the first that adds little enough, or else to 8 bits."""
    ladders, narrow = {}, [codec for codec in NARROW if codec in formats]
    for name, shape in shapes.items():
        before = stored_db(component.tensors[name])
        if (widest := nearest_fitting(UNPACKED, shape)) is None:
            continue
        steps: list[Codec] = []
        for codec in (*(() if is_measured_by_host(name) else narrow), widest):
            if codec.suits(shape) and not (steps and steps[-1].bits == codec.bits):
                steps.append(codec)
                if added_db(before, FORMAT_DB[codec.name]) <= MOST_ADDED_DB:
                    break
        ladders[name] = steps
    return ladders


def _convertible(component: Component, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    names = [name for name in component.linear_weights() if is_gguf_quantized(component.tensors[name])]
    if component.linear is not None:  # a torch module, which takes any of its linear layers quantized
        return names
    if unquantized_encoder(shapes):
        return []
    exempt = {*component.never_quantized, *never_quantized(shapes)}
    return [name for name in names if name not in exempt and not _READ_RAW.search(name)]


def _raised(
    component: Component, shapes: Mapping[str, tuple[int, ...]], ladders: Mapping[str, list[Codec]], spare: int
) -> dict[str, Codec]:
    """The mix with the least added error that takes `spare` more bytes than the narrowest."""

    def option(name: str, codec: Codec) -> Option:
        return Option(codec.nbytes(shapes[name]), added_db(stored_db(component.tensors[name]), FORMAT_DB[codec.name]))

    levels, _ = best_levels([[option(name, codec) for codec in own] for name, own in ladders.items()], spare)
    return {name: own[level] for (name, own), level in zip(ladders.items(), levels, strict=True)}
