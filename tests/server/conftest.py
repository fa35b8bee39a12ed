import os
from pathlib import Path

import pytest
from environment import later_editor_dir

from support import browser, served
from support.matrix import cases


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    (base / "elsewhere").mkdir()
    (base / "paths.yaml").write_text(f"mine:\n  diffusion_models: {base / 'elsewhere'}\n")
    with served.start(base, flags=["--extra-model-paths-config", str(base / "paths.yaml")]) as running:
        yield running


@pytest.fixture(scope="session", params=cases("later", full=["pinned"]))
def editor(request, tmp_path_factory):
    if request.param == "pinned":
        yield request.getfixturevalue("server")
        return
    if not later_editor_dir().is_dir():
        pytest.skip("scripts/dev.py installs the later editor")
    flags = ["--front-end-root", str(later_editor_dir())]
    with served.start(tmp_path_factory.mktemp("later"), flags=flags, families=["wan"]) as running:
        yield running


@pytest.fixture(scope="module", params=cases("Nodes 2.0", full=["canvas"]))
def opened(request, editor):
    with browser.open_page(editor, {"Comfy.VueNodes.Enabled": request.param != "canvas"}) as page:
        page.set_default_timeout(20_000)
        yield page
    editor.call("/settings", {"Comfy.VueNodes.Enabled": False})


@pytest.fixture
def page(opened, request):
    """A new tab with a model, a stack and a node that saves."""
    from support.editor import new_tab  # only the tests with a browser need playwright

    new_tab(opened)
    yield opened
    if folder := os.environ.get("WEIGHTLIFT_SCREENSHOTS"):
        opened.screenshot(path=Path(folder, f"{request.node.name}.png"))
