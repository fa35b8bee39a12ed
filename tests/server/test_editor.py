"""The rows and the reports, in the editor and the rendering that test_browser.py does not use."""

import json
import re

from environment import ROOT
from playwright.sync_api import expect

from support.browser import command, on_node, prompt, queue, set_widgets
from support.editor import (
    FILES,
    INSIDE,
    LOAD,
    OFFLOAD,
    SAVE,
    STACK,
    commit,
    control,
    expect_report,
    inputs_of,
    new_tab,
    pick,
    rows_of,
    type_in,
)


def test_rows_are_added_moved_switched_and_removed_with_all_their_values(page):
    for row, file in enumerate(FILES, 1):
        if row > 1:
            control(page, "add a row").click()
        pick(page, row, file)
    type_in(page, "strength 1", 0.5)
    control(page, "more for row 2").click()
    for label, value in (("CLIP strength 2", 0.25), ("strength 2", 0), ("blocks 2", "0:0"), ("end 2", 0.5)):
        type_in(page, label, value)
    control(page, "fade 2").select_option("out")
    control(page, "on 3").uncheck()
    fields = ("lora", "strength", "clip_strength", "blocks", "end", "fade", "enabled")
    rows = [
        (FILES[0], 0.5, 0.5, "", 1, "none", True),
        (FILES[1], 0, 0.25, "0:0", 0.5, "out", True),
        (FILES[2], 1, 1, "", 1, "none", False),
    ]
    assert rows_of(page, *fields) == rows
    control(page, "move row 2 up").click()
    assert rows_of(page, *fields) == [rows[1], rows[0], rows[2]]
    control(page, "remove row 2").click()
    assert rows_of(page, *fields) == [rows[1], rows[2]]
    command(page, "Comfy.Undo")
    expect(control(page, "LoRA 2")).to_have_text("wan_0")
    assert rows_of(page, *fields) == [rows[1], rows[0], rows[2]]
    control(page, "remove row 1").click()
    control(page, "add a row").click()
    assert rows_of(page, *fields) == [rows[0], rows[2], ("None", 1, 1, "", 1, "none", True)]


def test_edits_stay_when_the_count_changes_and_eight_rows_are_short(page):
    for count in "45":
        set_widgets(page, STACK, {"loras": count, "loras.lora_2": FILES[0]})
    set_widgets(page, STACK, {"loras.lora_2": FILES[1], "loras.strength_2": 0.3, "loras.lora_5": FILES[2]})
    set_widgets(page, STACK, {"loras": "4"})
    assert rows_of(page, "lora", "strength")[1] == (FILES[1], 0.3)
    set_widgets(page, STACK, {"loras": "8", "loras.strength_2": 1})
    assert rows_of(page, "lora")[4] == (FILES[2],)
    expect(control(page, "strength 8")).to_be_visible()
    assert on_node(page, STACK, "return node.size[1]") < 450
    assert page.locator(".lg-node").get_by_text("on_unmatched").count() == 0
    visible = "return node.widgets.filter((w) => node.isWidgetVisible(w)).map((w) => w.name)"
    assert on_node(page, STACK, visible) == ["loras", "weightlift_rows"]
    set_widgets(page, STACK, {"on_unmatched": "error"})
    page.wait_for_timeout(500)
    assert "on_unmatched" in on_node(page, STACK, visible)
    assert page.locator(".lg-node").get_by_text("on_unmatched").count() == min(page.locator(".lg-node").count(), 1)


def test_a_stack_added_after_refresh_offers_the_files_and_edits_do_not_validate_them(page):
    store = "document.querySelector('#vue-app').__vue_app__.config.globalProperties.$pinia._s.get('nodeDef')"
    command(page, "Comfy.NewBlankWorkflow")
    page.evaluate("app.refreshComboInNodes()")
    new_tab(page)
    control(page, "add a row").click()
    pick(page, 2, FILES[0])
    assert rows_of(page, "lora") == [("None",), (FILES[0],)]
    validated = page.evaluate(f"JSON.stringify({store}.nodeDefsByName.{STACK}.input)")
    assert "on_unmatched" in validated
    assert FILES[0] not in validated


def test_a_released_workflow_keeps_its_values(opened):
    opened.evaluate(
        "(graph) => app.loadGraphData(graph)", json.loads((ROOT / "tests/promises/workflow.json").read_text())
    )
    released = json.loads((ROOT / "tests/promises/api.json").read_text())
    for _ in range(2):
        found = prompt(opened)
        assert [
            number for number, node in released.items() if not found[number]["inputs"].items() >= node["inputs"].items()
        ] == []
        assert rows_of(opened, "enabled", "start", "end", "fade") == [(True, 0, 1, "none")] * 3
        assert on_node(opened, STACK, "return node.outputs.map(({ name }) => name)")[2:] == ["report", "trigger_words"]
        opened.evaluate("app.loadGraphData(app.rootGraph.serialize())")


def test_in_a_subgraph_values_show_and_reports_follow_failure_and_undo(page):
    set_widgets(page, STACK, {"loras.lora_1": FILES[0], "mode": "merge"})
    page.evaluate("void app.graph.convertToSubgraph(new Set(app.graph.nodes.slice(0, 2)))")
    page.evaluate(f"app.canvas.openSubgraph({INSIDE}, app.rootGraph.nodes.find((node) => node.subgraph))")
    commit(page)
    assert queue(page) == "execution_success"
    expect_report(page, STACK, "16/16 layers", INSIDE)
    stack = f"{INSIDE}.findNodesByType('{STACK}')[0]"
    assert page.evaluate(f"{stack}.isWidgetVisible({stack}.widgets.find((w) => w.name === 'mode'))")
    page.evaluate(f"{stack}.widgets.find((w) => w.name === 'loras.blocks_1').value = '99:0'")
    commit(page)
    assert queue(page) == "execution_error"
    expect_report(page, STACK, "names no block", INSIDE)
    command(page, "Comfy.Undo")
    assert inputs_of(page)["loras.blocks_1"] == ""
    expect_report(page, LOAD, "wan.safetensors: Wan", INSIDE)


def test_each_report_stays_with_its_tab_and_its_run(page):
    page.evaluate("window.first = app.extensionManager.workflow.activeWorkflow")
    new_tab(page)
    page.evaluate("window.second = app.extensionManager.workflow.activeWorkflow")
    switch = "(tab) => app.loadGraphData(window[tab].activeState, true, true, window[tab])"
    set_widgets(page, STACK, {"loras.lora_1": FILES[1], "loras.strength_1": 0.37})
    # The job waits behind a slow one, so that it runs while the other tab is in front.
    page.evaluate("""() => app.api.fetchApi('/prompt', { method: 'POST', body: JSON.stringify({
      prompt: { 1: { class_type: 'ProbeWait', inputs: { seconds: 2 + Math.random() } } } }) })""")
    commit(page)
    page.evaluate("window.ended = 0; app.api.addEventListener('execution_success', () => window.ended = 1)")
    command(page, "Comfy.QueuePrompt")
    page.evaluate(switch, "first")
    assert not page.evaluate("window.ended")
    page.wait_for_function("window.ended")
    for tab, pattern in (("first", "^$"), ("second", "x0.37"), ("first", "^$"), ("second", "x0.37")):
        page.evaluate(switch, tab)
        page.wait_for_timeout(500)
        expect_report(page, STACK, pattern)
        assert page.get_by_text("x0.37").locator("visible=true").count() == (tab == "second")

    set_widgets(page, LOAD, {"checkpoint": "gone.safetensors"})
    commit(page)
    command(page, "Comfy.QueuePrompt")
    expect_report(page, LOAD, "^'gone.safetensors' is not in")
    for tab in ("first", "second"):
        page.evaluate(switch, tab)
    page.wait_for_timeout(500)
    expect_report(page, LOAD, "^'gone.safetensors' is not in")


def test_small_sizes_are_kept_and_the_date_is_filled_in(page):
    page.evaluate("(kind) => void app.graph.add(LiteGraph.createNode(kind))", OFFLOAD)
    for kind, name, size in ((OFFLOAD, "budget_gb", 0.04), (SAVE, "max_shard_gb", 0.005)):
        typed = "const w = node.widgets.find((w) => w.name === value[0]); w.value = value[1]; w.callback(value[1]);"
        assert on_node(page, kind, f"{typed} return node.isWidgetVisible(w)", [name, size])
        assert inputs_of(page, kind)[name] == size
    set_widgets(page, SAVE, {"filename_prefix": "diffusion_models/%date:yyyy%"})
    assert re.fullmatch(r"diffusion_models/20\d\d", inputs_of(page, SAVE)["filename_prefix"])
