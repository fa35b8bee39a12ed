"""The list of what we rely on in ComfyUI is whole, and a host that lacks any of it is refused by name."""

import ast
import inspect
import json
import math
import pkgutil
import re
import uuid
import warnings
import weakref
from collections import Counter

import pytest
import torch
from environment import ROOT, comfyui_dir

from support import answers, disk, host, served
from weightlift.nodes.host import contract

REQUIRED = [f"{module}.{name}" for module, names in contract.REQUIRED.items() for name in names.split()]
METHODS = [name for name, value in vars(contract.Patcher).items() if callable(value) and not name.startswith("__")]
NOT_THE_HOSTS = {"__tensor_flatten__", "remove_duplicate", "embedding_dim", "num_embeddings"}  # torch's
NOT_THE_HOSTS |= {"edm_mean", "edm_std"}  # keys of files
NODES = [name for name in dir(host.extension) if re.match("Load|Apply|Fp8|Optimize|Block|Save|Calibrate|Compare", name)]


def nodes_in(*patterns, root=ROOT):
    paths = (path for pattern in patterns for path in root.glob(pattern) if path.name != "contract.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]


def names_used(nodes):
    """Attributes, and whatever may be one or an argument when it is given as text or by keyword."""
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    texts += [node.arg or "" for node in nodes if isinstance(node, ast.keyword)]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    texts = [f"weight{text}" if text in ("_function", "_lowvram_function") else text for text in texts]  # in f-strings
    return attributes | {text for text in texts if text.isidentifier() and "_" in text.rstrip("_")}


def names_defined(nodes):
    """Functions, classes, and the fields of classes."""
    fields = [
        own.target for node in nodes if isinstance(node, ast.ClassDef) for own in node.body if hasattr(own, "target")
    ]
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    names = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    return names | {field.id for field in fields} | {node.attr for node in stored if ast.unparse(node.value) == "self"}


def listed(table):
    return {word for names in table.values() for word in re.findall(r"\w+", names)}


@pytest.fixture(scope="module")
def hosts_names():
    nodes = nodes_in("comfy/*.py", "comfy/weight_adapter/*.py", "comfy_api/torch_helpers/*.py", root=comfyui_dir())
    return names_used(nodes) | names_defined(nodes) | {node.arg for node in nodes if isinstance(node, ast.arg)}


def test_every_internal_that_the_source_imports_is_listed():
    used = set()
    for node in nodes_in("nodes/host/**/*.py"):
        if isinstance(node, ast.ImportFrom) and not node.level:
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            used.add(re.sub(r"^management\.", "comfy.model_management.", ast.unparse(node)))
    internals = {found[0] for name in used if (found := re.match(r"(comfy\.\w+|folder_paths)\.\w+", name))}
    assert len(internals) > 40
    assert [name for name in internals if not any(f"{listed}.".startswith(f"{name}.") for listed in REQUIRED)] == []


def test_so_is_every_attribute_of_the_hosts_objects(hosts_names):
    """Any name that neither Python, torch nor we define, if the host has it or it is private or comfy's."""
    libraries = (torch, torch.nn, torch.cuda, torch.Tensor, torch.nn.Linear(1, 1), torch.device, torch.dtype)
    builtin = (str, dict, list, set, type, re, re.Pattern, json, math, uuid, warnings, weakref, inspect, Counter)
    known = {name for owner in (*libraries, *builtin) for name in dir(owner)} | NOT_THE_HOSTS
    known |= names_defined(nodes_in("loaders/**/*.py", "nodes/**/*.py"))
    used = names_used(nodes_in("nodes/host/**/*.py"))
    internals = {name for name in used - known if name in hosts_names or re.match(r"_[a-z]|comfy_.", name)}
    tables = (
        contract.REQUIRED,
        contract.OPTIONAL,
        contract.MEMBERS,
        {"": contract.LOAD_STATE, "modules": " ".join(contract.REQUIRED)},
    )
    covered = set().union(*map(listed, tables), dir(contract.Patcher), contract.Patcher.__annotations__)
    covered |= {name for method in METHODS for name in inspect.signature(getattr(contract.Patcher, method)).parameters}
    assert {"_v", "_comfy_tensor_file_slice", "comfy_patched_weights"} <= internals
    assert sorted(internals - covered) == []


def test_every_member_that_is_listed_is_in_the_host_and_is_used(hosts_names):
    members = listed(contract.MEMBERS)
    assert members - set(contract.MEMBERS["later hosts"].split()) - hosts_names == set()
    source = " ".join(p.read_text(encoding="utf-8").replace("{name}", "weight") for p in ROOT.glob("nodes/host/*/*.py"))
    assert members - set(re.findall(r"\w+", source)) == set()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the host's __del__ needs some too
def test_a_host_that_lacks_any_required_internal_is_refused(monkeypatch):
    contract.check_host("A node")
    for name in [*REQUIRED, *(f"comfy.model_patcher.ModelPatcher.{method}" for method in METHODS)]:
        owner, _, attribute = name.rpartition(".")
        with monkeypatch.context() as patch, answers.refused("A node cannot run", attribute, "Update Weightlift"):
            patch.delattr(pkgutil.resolve_name(owner), attribute)
            contract.check_host("A node")


def test_so_is_a_patcher_without_an_attribute_or_a_parameter(monkeypatch):
    def init(self, *arguments, init=host.comfy.model_patcher.ModelPatcher.__init__):
        init(self, *arguments)
        del self.backup_buffers

    monkeypatch.setattr(host.comfy.model_patcher.ModelPatcher, "__init__", init)
    monkeypatch.setattr(host.comfy.model_patcher.ModelPatcher, "clone", lambda self, disable_dynamic=False: self)
    with answers.refused("ModelPatcher.backup_buffers", "ModelPatcher.clone(model_override)"):
        contract.check_host("A node")


@pytest.mark.parametrize("node", [name for name in NODES if name not in ("SaveCalibration", "LoadCalibration")])
def test_each_node_checks_before_it_does_anything(monkeypatch, node):
    kind = getattr(host.extension, node)
    title, parameters = kind.define_schema().display_name, inspect.signature(kind.execute).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    monkeypatch.delattr(host.comfy.ops, "cast_bias_weight")
    with answers.refused(f"{title} cannot run on this ComfyUI", "comfy.ops.cast_bias_weight"):
        host.call(node, *[None] * len(needed))


def test_a_host_too_old_to_define_the_nodes_is_told_so(monkeypatch):
    monkeypatch.delattr(host.extension.io.Schema, "has_intermediate_output")
    with answers.refused("needs ComfyUI 0.30.0", "Update ComfyUI"):
        host.extension.Fp8Optimize.define_schema()


def test_every_node_that_may_use_the_cache_runs_again_when_a_cache_file_is_lost(models, cache_dir):
    nodes = [getattr(host.extension, name) for name in NODES if re.match("Load(?!Calib)|Fp8|Block", name)]
    model = host.load(host.put("diffusion_models", "wan.safetensors", served.sample_files("wan")[0]))
    kept = host.fp8(model, storage="disk")
    inputs = {"checkpoint": "wan.safetensors", "encoder": "t5.safetensors"}
    before = [node.fingerprint_inputs(**inputs) for node in nodes]
    assert [node.fingerprint_inputs(**inputs) for node in nodes] == before
    disk.needs_to_change_a_mapped_file()
    next(cache_dir.glob("*.weightlift")).unlink()
    assert [node.fingerprint_inputs(**inputs) != old for node, old in zip(nodes, before, strict=True)] == [True] * 5
    del kept
