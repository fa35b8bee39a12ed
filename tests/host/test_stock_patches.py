"""Each of stock's nodes that patches a MODEL, before the nodes of ours that give it new layers."""

import asyncio
import inspect

import pytest
from in_process import as_node

from support import host, served
from weightlift import WeightliftError

TIED = {"TorchCompileModel"}
"""Those that the manual names as refused."""


def defaults(kind):
    """Its inputs other than the model, if it needs nothing that another node must give."""
    inputs = {}
    for name, (type, *rest) in kind.INPUT_TYPES()["required"].items():
        options = rest[0] if rest else {}
        choices = type if isinstance(type, list) else options.get("options")
        if type != "MODEL" and "default" not in options and not choices:
            return None
        inputs[name] = None if type == "MODEL" else options["default"] if "default" in options else choices[0]
    return inputs


@pytest.fixture(scope="module")
def patch_nodes():
    asyncio.run(host.nodes.init_builtin_extra_nodes())
    kinds = {n: kind for n, kind in host.nodes.NODE_CLASS_MAPPINGS.items() if tuple(kind.RETURN_TYPES) == ("MODEL",)}
    found = {name: (kind, defaults(kind)) for name, kind in kinds.items()}
    return {name: (kind, inputs) for name, (kind, inputs) in found.items() if inputs and "model" in inputs}


def test_none_is_refused_for_holding_the_old_layers(patch_nodes):
    model, tried, refused = host.stock(served.sample_files("flux")[0]), [], set()
    for name, (kind, inputs) in patch_nodes.items():
        function = kind.execute if hasattr(kind, "define_schema") else getattr(kind(), kind.FUNCTION)
        try:
            with as_node():
                patched = function(**inputs | {"model": model})
        except Exception:  # it is for another family
            continue
        patched = asyncio.run(patched) if inspect.iscoroutine(patched) else patched
        tried.append(name)
        try:
            host.offload(getattr(patched, "args", patched)[0])
        except WeightliftError as error:
            assert "tied to its present layers" in str(error)
            refused.add(name)
    assert len(tried) > 30
    assert refused == TIED
