"""Working a stack's table in the editor."""

import re

from playwright.sync_api import expect

from support import served
from support.browser import command, prompt, set_widgets

LOAD, STACK, FP8, OFFLOAD = (kind for kind, _ in served.four_nodes("wan"))
SAVE = "WeightliftSaveCheckpoint"
FILES = [name for name, _ in served.rows("wan")]
INSIDE = "app.rootGraph.nodes.find((node) => node.subgraph).subgraph"


def new_tab(page):
    command(page, "Comfy.NewBlankWorkflow")
    page.evaluate(
        """(kinds) => {
          const nodes = kinds.map((kind) => app.graph.add(LiteGraph.createNode(kind)));
          nodes.forEach((node, n) => (node.pos = [400 + 480 * n, 200]));
          nodes.reduce((from, to) => (from.connect(0, to, 0), to));
          Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
        }""",
        [LOAD, STACK, SAVE],
    )
    set_widgets(page, LOAD, {"checkpoint": "wan.safetensors"})
    commit(page)


def commit(page):
    """What the editor does after a click or a key."""
    tracker = "const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker"
    page.evaluate(f"{{ {tracker}; (tracker.captureCanvasState ?? tracker.checkState).call(tracker) }}")


def control(page, label):
    return page.get_by_label(label, exact=True).locator("visible=true")


def type_in(page, label, value):
    control(page, label).fill(str(value))
    control(page, label).press("Tab")


def pick(page, row, file):
    control(page, f"LoRA {row}").click()
    page.locator(".litecontextmenu").get_by_text(file, exact=True).click()


def inputs_of(page, kind=STACK):
    return next(node["inputs"] for node in prompt(page).values() if node["class_type"] == kind)


def rows_of(page, *fields):
    inputs = inputs_of(page)
    return [tuple(inputs[f"loras.{field}_{n}"] for field in fields) for n in range(1, int(inputs["loras"]) + 1)]


def expect_report(page, kind, pattern, graph="app.rootGraph"):
    report = f"{graph}.findNodesByType(kind)[0].weightliftPanel?.content.textContent ?? ''"
    page.wait_for_function(f"([kind, pattern]) => new RegExp(pattern).test({report})", arg=[kind, pattern])
    if pattern != "^$":
        expect(page.locator(".weightlift-report").filter(has_text=re.compile(pattern))).to_be_visible()
