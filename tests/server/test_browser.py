"""The pack in ComfyUI's own frontend. WEIGHTLIFT_SCREENSHOTS names a folder to keep the pictures in."""

import json
import os
import re
import shutil
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from urllib.parse import quote

import pytest
import samples
import torch
from comfy_server import JobError
from environment import ROOT
from playwright.sync_api import TimeoutError as PageTimeoutError

from support import browser, files, served
from support.browser import on_node, prompt, queue, set_widgets

LOAD, STACK, FP8, OFFLOAD = KINDS = [kind for kind, _ in served.four_nodes("wan")]
COMPARE = "WeightliftCompareModels"
SEARCHES = {
    "diffusers": "Load Sharded Checkpoint",
    "multiple loras": "Apply LoRA Stack",
    "quantize": "FP8 Optimize",
    "block swap": "Block Offload Loader",
}
MARKUP = "<img src=x onerror=window.injected=1>.safetensors"
TEMPLATES = sorted((ROOT / "example_workflows").glob("*.json"))
FULL_HD = {"width": 1920, "height": 1080}
BARS = (60, 100)  # the pixels that the editor's side bar and top bars cover
TALLEST_REPORT = 320
# For each input that names a file: the folders it may be in, and a sample to take its place if there is one.
FILE_INPUTS = {
    "checkpoint": ("diffusion_models|diffusers", "wan"),
    "loras.lora": ("loras", "wan_0.safetensors"),
    "encoder": ("text_encoders", "stand_in.safetensors"),
    "clip_name": ("text_encoders", None),
    "vae_name": ("vae", None),
}


@pytest.fixture(scope="module")
def page(server):
    models = server.base / "models"
    shapes = samples.shapes_of("wan", num_layers=12)
    samples.write_shards(models / "diffusion_models" / "small_wan", samples.random_weights(shapes, torch.bfloat16), 3)
    linears = samples.block_linears(shapes)
    for name, modules, alpha in (
        ("motion.safetensors", linears, 4.0),
        ("style.safetensors", linears[70:], None),
        (MARKUP, linears[:9], None),
    ):
        files.save(models / "loras" / name, samples.random_lora(shapes, modules, 8, 0, alpha))
    files.save(models / "text_encoders" / "stand_in.safetensors", {"x": torch.ones(1)})
    with browser.open_page(server, {"Comfy.NodeBadge.NodeSourceBadgeMode": "None"}) as opened:
        yield opened


def shoot(page, tmp_path, name, clip=None):
    page.wait_for_timeout(500)
    page.screenshot(path=Path(os.environ.get("WEIGHTLIFT_SCREENSHOTS") or tmp_path, f"{name}.png"), clip=clip)


def around_our_nodes(page, margin=14):
    """At a zoom of 1 and no offset."""
    page.wait_for_timeout(500)
    boxes = [on_node(page, kind, "return [...node.getBounding()]") for kind in KINDS]
    x, y = (min(box[axis] for box in boxes) - margin for axis in (0, 1))
    right, bottom = (max(box[axis] + box[axis + 2] for box in boxes) + margin for axis in (0, 1))
    return {"x": x, "y": y, "width": right - x, "height": bottom - y}


def add_from_search(page, words, title, x, y):
    count = page.evaluate("app.graph.nodes.length")
    box = page.get_by_placeholder("Add a node...")
    for _ in range(10):  # a busy page takes a double click for two, and the dialog ignores one just after it closed
        page.mouse.dblclick(x, 600)
        with suppress(PageTimeoutError):
            box.wait_for(timeout=4000)
            break
    box.fill(words)
    page.locator("#results-list").get_by_text(title, exact=True).first.click()
    page.wait_for_function(f"app.graph.nodes.length > {count}")
    box.wait_for(state="detached")
    page.wait_for_timeout(500)
    return page.evaluate("(at) => { const node = app.graph.nodes.at(-1); node.pos = at; return node.type }", [x, y])


def reports(page):
    page.wait_for_function("(kinds) => kinds.every((k) => app.graph.findNodesByType(k)[0].weightliftPanel)", arg=KINDS)
    return [on_node(page, kind, "return node.weightliftPanel.content.textContent") for kind in KINDS]


def test_from_search_to_a_damaged_shard(server, page, tmp_path):
    page.evaluate("app.graph.clear(); app.canvas.ds.scale = 1; app.canvas.ds.offset = [0, 0]")
    assert [add_from_search(page, *search, 90 + 475 * n, 180) for n, search in enumerate(SEARCHES.items())] == KINDS
    page.evaluate(
        """() => {
          const [load, stack, fp8, offload] = app.graph.nodes;
          const [inputs, sampler, save] = ["BlankInputs", "KSampler", "SaveLatent"].map((kind, n) => {
            const node = app.graph.add(LiteGraph.createNode(kind));
            node.pos = [1050 + 310 * n, 740];
            return node;
          });
          [load, stack, fp8, offload, sampler, save].reduce((from, to) => (from.connect(0, to, 0), to));
          offload.connect(0, inputs, 0);
          for (const [output, input] of [[0, 1], [0, 2], [1, 3]]) inputs.connect(output, sampler, input);
        }"""
    )
    set_widgets(page, "KSampler", {"steps": 2, "control_after_generate": "fixed"})
    set_widgets(page, LOAD, {"checkpoint": f"small_wan/{samples.shard_name(1, 3)}"})
    set_widgets(page, FP8, {"format": "fp8_e4m3fn"})
    set_widgets(page, OFFLOAD, {"resident_blocks": 3})
    rows = {
        "loras.lora_1": "motion.safetensors",
        "loras.strength_1": 0.8,
        "loras.clip_strength_1": 0.8,
        "loras.lora_2": "style.safetensors",
        "loras.blocks_2": "10-:2",
    }
    set_widgets(page, STACK, {"loras": "2", **rows})
    for count in ("1", "16", "2"):
        set_widgets(page, STACK, {"loras": count})
    graph = prompt(page)
    assert next(node["inputs"] for node in graph.values() if node["class_type"] == STACK).items() >= rows.items()
    assert page.get_by_label("blocks 2", exact=True).input_value() == "10-:2"

    assert queue(page) == "execution_success"
    first = reports(page)
    for report, part in zip(
        first, ("3 files", "120/120 layers", "120 layers to fp8_e4m3fn", "3 of 12 blocks on the GPU"), strict=True
    ):
        assert part in report
    assert (
        page.eval_on_selector_all(".weightlift-strip", "strips => strips.map((strip) => strip.children.length)")
        == [12] * 4
    )
    shoot(page, tmp_path, "nodes", around_our_nodes(page))
    assert prompt(page) == graph

    saved = page.evaluate("JSON.stringify(app.graph.serialize())")
    (tmp_path / "saved.json").write_text(saved)
    browser.visit(page, server)
    page.set_input_files("#comfy-file-input", tmp_path / "saved.json")
    page.wait_for_function(f"app.graph.findNodesByType('{STACK}').length")
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename === 'saved'")  # after its nodes
    assert prompt(page) == graph
    assert queue(page) == "execution_success"
    assert reports(page) == first

    set_widgets(page, STACK, {"loras.lora_2": MARKUP, "loras.blocks_2": ""})
    assert queue(page) == "execution_success"
    assert MARKUP in reports(page)[1]
    assert page.evaluate("[window.injected, document.querySelector('.weightlift-report img')]") == [None, None]

    files.cut(server.base / "models" / "diffusion_models" / "small_wan" / samples.shard_name(2, 3), 5000)
    assert queue(page) == "execution_error"
    assert "is cut short by 5.0 KB" in reports(page)[0]
    opacities = [on_node(page, kind, "return node.weightliftPanel.content.style.opacity") for kind in KINDS]
    assert opacities == ["", "0.4", "0.4", "0.4"]
    page.get_by_role("button", name="View details").click()
    page.get_by_text("is cut short by 5.0 KB").first.wait_for()
    shoot(page, tmp_path, "error")


def test_fit_calibrate_and_compare_show_both_pictures_on_the_node(server, page, tmp_path):
    shutil.copytree(ROOT / "demo" / "model", server.base / "models" / "diffusion_models" / "drawings")
    page.evaluate(
        """(kinds) => {
          app.graph.clear();
          app.canvas.ds.offset = [0, 0];
          const [load, inputs, calibrate, fit, compare] = kinds.map((kind, n) => {
            const node = app.graph.add(LiteGraph.createNode(kind));
            node.pos = [90 + 460 * ((n + 1) % 5), 180];
            return node;
          });
          for (const node of [calibrate, fit, compare]) load.connect(0, node, 0);
          for (const node of [calibrate, compare]) {
            ["positive", "latent_image"].forEach((name, n) => inputs.connect(n, node, node.findInputSlot(name)));
          }
          calibrate.connect(0, fit, fit.findInputSlot("calibration"));
          fit.connect(0, compare, 1);
          inputs.connect(2, compare, compare.findInputSlot("vae"));
        }""",
        [LOAD, "DemoInputs", "WeightliftCalibrate", FP8, COMPARE],
    )
    set_widgets(page, LOAD, {"checkpoint": f"drawings/{samples.shard_name(1, 3)}"})
    set_widgets(page, FP8, {"size_gb": 0.007})
    assert queue(page) == "execution_success"
    page.wait_for_function(
        """(kind) => {
          const node = app.graph.findNodesByType(kind)[0], picture = node.widgets.at(-1);
          return node.imgs?.[0].width === 64 && picture.name.includes("image") && picture.y + 200 < node.size[1];
        }""",
        arg=COMPARE,
    )
    shoot(page, tmp_path, "compare")
    fitted, compared = (on_node(page, own, "return node.weightliftPanel.content.textContent") for own in (FP8, COMPARE))
    assert "the most exact mix within size_gb" in fitted
    assert 0 < float(re.match(r"error ([\d.]+)%", compared)[1]) < 3


def test_refresh_offers_new_files_in_every_row(server, page):
    def offered(kind, name):
        return on_node(page, kind, "return node.widgets.find((w) => w.name === value).options.values", name)

    page.evaluate("(kinds) => { app.graph.clear(); kinds.map((k) => app.graph.add(LiteGraph.createNode(k))) }", KINDS)
    for kind in ("loras", "diffusion_models"):
        files.save(server.base / "models" / kind / "new.safetensors", {"x": torch.ones(1)})
    assert "new.safetensors" not in offered(STACK, "loras.lora_1")
    page.evaluate("app.refreshComboInNodes()")
    assert "new.safetensors" in offered(LOAD, "checkpoint")
    assert "new.safetensors" in offered(STACK, "loras.lora_1")
    set_widgets(page, STACK, {"loras": "3"})
    assert "new.safetensors" in offered(STACK, "loras.lora_3")


def test_a_saved_lora_can_be_picked_at_once(page):
    page.evaluate(
        """(kinds) => {
          app.graph.clear();
          kinds.map((kind) => app.graph.add(LiteGraph.createNode(kind))).reduce((a, b) => (a.connect(0, b, 0), b));
        }""",
        [LOAD, STACK, "WeightliftSaveLora"],
    )
    set_widgets(page, LOAD, {"checkpoint": "wan.safetensors"})
    set_widgets(page, STACK, {"loras.lora_1": "wan_0.safetensors"})
    assert queue(page) == "execution_success"
    page.wait_for_function(
        """(kind) => app.graph.findNodesByType(kind)[0].widgets.find((w) => w.name === "loras.lora_1")
             .options.values.includes("weightlift_00001_.safetensors")""",
        arg=STACK,
    )
    set_widgets(page, STACK, {"loras.lora_1": "weightlift_00001_.safetensors"})
    assert queue(page) == "execution_success"


def test_a_stack_saved_with_no_rows_opens_with_none(page):
    page.evaluate("(kind) => { app.graph.clear(); app.graph.add(LiteGraph.createNode(kind)) }", STACK)
    set_widgets(page, STACK, {"loras": "0", "mode": "merge"})
    page.evaluate("app.loadGraphData(app.graph.serialize())")
    assert [node["inputs"] for node in prompt(page).values()] == [
        {"loras": "0", "mode": "merge", "on_unmatched": "report"}
    ]


def test_example_workflows_are_offered_with_their_thumbnails(server, page):
    assert sorted(server.call("/workflow_templates")["weightlift"]) == [path.stem for path in TEMPLATES]
    assert len({json.loads(path.read_bytes())["id"] for path in TEMPLATES}) == len(TEMPLATES) == 7
    for path in TEMPLATES:
        reply = page.request.get(f"{server.url}/api/workflow_templates/weightlift/{quote(path.stem)}.jpg")
        assert reply.ok
        assert reply.body().startswith(b"\xff\xd8\xff")
        assert len(reply.body()) < 60_000


@pytest.fixture(params=TEMPLATES, ids=lambda path: path.stem)
def template(request, page):
    """A template as it is saved. It is open on the page."""
    saved = json.loads(request.param.read_bytes())
    page.set_viewport_size(FULL_HD)
    page.evaluate("(graph) => app.loadGraphData(graph)", saved)
    page.wait_for_timeout(500)  # the tables and the folded inputs set their nodes' heights on a timer
    return saved


def overlap(one, other):
    return all(one[axis] < other[axis + 2] and other[axis] < one[axis + 2] for axis in (0, 1))


def test_example_workflows(server, page, template):
    check_opens_readable(page, template)
    check_lacks_only_the_files_in_its_note(server, page, template)
    check_is_compact_enough_for_the_templates_dialog(page, template)


def check_opens_readable(page, template):
    scale, (left, top) = page.evaluate("[app.canvas.ds.scale, [...app.canvas.ds.offset]]")
    assert scale == template["extra"]["ds"]["scale"] >= 0.7
    boxes = {}
    for number, kind, (x, y, width, height) in page.evaluate(
        "app.graph.nodes.map((node) => [node.id, node.type, [...node.getBounding()]])"
    ):
        ours = kind.startswith("Weightlift")
        boxes[kind, number] = (x, y, x + width, y + height + ours * TALLEST_REPORT)
        if ours or kind == "MarkdownNote":
            assert BARS[0] <= (x + left) * scale < (x + left + width) * scale <= FULL_HD["width"], kind
            assert BARS[1] <= (y + top) * scale < (y + top + height) * scale <= FULL_HD["height"], kind
    assert [pair for pair in combinations(boxes, 2) if overlap(*map(boxes.get, pair))] == []


def check_is_compact_enough_for_the_templates_dialog(page, template):
    """The dialog ignores the saved zoom, and fits the whole graph."""
    page.evaluate("(graph) => app.loadGraphData(graph, true, true, null, { openSource: 'template' })", template)
    scale = page.evaluate("app.canvas.ds.scale")
    assert scale != template["extra"]["ds"]["scale"]
    experts = sum(node["type"] == LOAD for node in template["nodes"])
    assert scale >= (0.7 if experts == 1 else 0.6)


def check_lacks_only_the_files_in_its_note(server, page, template):
    opened = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    saved_values, opened_values = (
        {node["id"]: node.get("widgets_values", []) for node in graph["nodes"]} for graph in (template, opened)
    )
    assert opened_values == saved_values
    (note,) = (node["widgets_values"][0] for node in template["nodes"] if node["type"] == "MarkdownNote")
    graph, absent = prompt(page), []
    assert {own["inputs"]["format"] for own in graph.values() if "Optimize" in own["class_type"]} <= {"auto"}
    for inputs in (node["inputs"] for node in graph.values()):
        for name, file in inputs.items():
            if not str(file).endswith(".safetensors"):
                continue
            folders, stand_in = FILE_INPUTS[re.sub(r"_\d+$", "", name)]
            assert re.search(rf"`models/({folders})/.*{re.escape(file.split('/')[0])}.*\([\d.]+ GB", note), file
            if stand_in:
                inputs[name] = stand_in
            else:
                absent.append(f"{name}: '{file}'")

    if absent:
        # The server checks every node and link before it turns a job down.
        with pytest.raises(JobError) as refusal:
            server.submit(graph)
        assert sorted(fault.split(" not in ")[0] for fault in str(refusal.value).split("; ")) == sorted(absent)
    elif any(node["class_type"] == "CLIPTextEncode" for node in graph.values()):
        with pytest.raises(JobError, match="came without a CLIP"):  # the sample model brings no text encoder
            server.run(graph)
    else:
        assert server.run(graph)["status"]["completed"]


def test_a_released_workflow_opens_to_its_api_form(page):
    page.evaluate(
        "(graph) => app.loadGraphData(graph)", json.loads((ROOT / "tests/promises/workflow.json").read_text())
    )
    found, released = prompt(page), json.loads((ROOT / "tests/promises/api.json").read_text())
    for number, node in released.items():
        assert found[number]["inputs"].items() >= node["inputs"].items()
