"""The rules of the tree."""

import ast
import re
import subprocess
import sys

import pytest
from environment import ROOT

HOST_MODULES = {"comfy", "comfy_api", "comfy_extras", "comfy_kitchen", "comfy_aimdo", "folder_paths", "nodes", "server"}


def imports(path):
    tree = ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 10))
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("pattern", "allowed"), [("loaders/**/*.py", {"comfy_kitchen"}), ("nodes/*.py", {"comfy_api"}), ("__*__.py", set())]
)
def test_only_the_host_layer_touches_comfyui(pattern, allowed):
    paths = list(ROOT.glob(pattern))
    assert paths
    assert {path.name: found for path in paths if (found := imports(path) & HOST_MODULES - allowed)} == {}


LAYERS = ("common", "families", "checkpoint", "quant", "lora", "model", "calibration", "plan", "execute", "export")
LAYERS += ("offload", "library", "distributed")


def test_imports_between_the_folders_of_loaders_run_downwards_only():
    folder = ROOT / "loaders"
    assert {path.stem for path in folder.iterdir() if not path.name.startswith("__")} == set(LAYERS)
    upwards = []
    for path in folder.glob("**/*.py"):
        parts = path.relative_to(folder).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                imported = node.module.partition(".")[0]
                upwards += [(parts, imported)] * (LAYERS.index(imported) > LAYERS.index(parts[0]))
    assert upwards == []


def test_only_the_codecs_name_a_format():
    named = re.compile(r"(?i)(fp8_e.m.*|float8_e[45].*|e4m3|e5m2|(mx|nv)fp[48]|int8_\w+|.*w[46]a[48].*)")
    found = {
        (path.name, value)
        for path in (*ROOT.glob("loaders/**/*.py"), *ROOT.glob("nodes/host/**/*.py"))
        if path.parent.name != "quant" and path.name != "spec.py"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        for value in (getattr(node, field, None) for field in ("id", "attr", "value"))
        if isinstance(value, str) and " " not in value and (named.fullmatch(value) or value == "INT8")
    }
    assert found == set()


@pytest.mark.parametrize(
    ("ci", "reason", "passes"),
    [("true", "no chromium", False), ("", "no chromium", True), ("true", "it needs a real GPU", True)],
)
@pytest.mark.parametrize("source", ["def test_it(): pytest.skip({!r})", "pytest.skip({!r}, allow_module_level=True)"])
def test_in_ci_a_skip_fails(tmp_path, child_env, ci, reason, passes, source):
    (tmp_path / "test_skip.py").write_text(f"import pytest\n{source.format(reason)}")
    (tmp_path / "test_other.py").write_text("def test_other(): pass")
    env = child_env | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest", "-p", "support.skips"], cwd=tmp_path, env=env)
    assert (done.returncode == 0) == passes


def test_the_pack_has_nothing_that_the_registry_forbids():
    for path in (*ROOT.glob("loaders/**/*.py"), *ROOT.glob("nodes/**/*.py")):
        assert "subprocess" not in imports(path)
        assert not re.search(r"(?<![\w.])(eval|exec)\(", path.read_text(encoding="utf-8"))


WITHOUT_POSIX = """
import builtins, mmap, os, sys, torch
from safetensors.torch import save_file
from support import toy
import weightlift
from weightlift.loaders.common import memory

for name in ("posix_fadvise", "pread", "preadv", "sysconf"):
    delattr(os, name)
del mmap.MAP_PRIVATE, mmap.MADV_DONTNEED
sys.platform, real = "other", builtins.open
builtins.open = lambda path, *a, **k: real("/absent" if str(path).endswith("pagemap") else path, *a, **k)
memory.psutil.WINDOWS, memory.psutil.LINUX = True, False

save_file(toy.weights(), "toy.safetensors")
model, plain, recipe = toy.empty(), toy.empty(), weightlift.Recipe("toy.safetensors", [toy.lora()], "fp8_e4m3fn")
weightlift.bake(recipe, "baked", per_block=True)
weightlift.load_into(plain, "baked")
weightlift.load_into(model, recipe, storage="disk")
weightlift.offload_blocks(model, "cpu", resident_blocks=1, source="disk")
assert torch.equal(model(toy.inputs()), plain(toy.inputs()))
assert not {"comfy", "diffusers", "transformers"} & set(sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux's calls away")
def test_everything_has_a_fallback_without_posix_calls(tmp_path, child_env):
    env = child_env | {"WEIGHTLIFT_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
