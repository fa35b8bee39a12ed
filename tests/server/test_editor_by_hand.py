"""The editor under real keys and clicks, in the order that a hand makes them: it runs what it shows."""

import json
import shutil

import pytest
from environment import ROOT
from playwright.sync_api import expect

from support.browser import on_node, prompt, queue
from support.editor import FILES, INSIDE, STACK, commit, control, expect_report, inputs_of, pick, rows_of


@pytest.fixture
def panel(page):
    page.get_by_label("Toggle properties panel").first.click()
    yield page.get_by_test_id("properties-panel")
    page.get_by_label("Toggle properties panel").last.click()


def write(page, label, text):
    """Click the field and type over it. The cursor stays there."""
    control(page, label).click()
    page.keyboard.press("Control+a")
    page.keyboard.type(text)


def fill_rows(page, files=FILES):
    for row, file in enumerate(files, 1):
        if row > 1:
            control(page, "add a row").click()
        pick(page, row, file)


def wire(page, name, value):
    """Link a new number to an input of the stack."""
    on_node(
        page,
        STACK,
        """const number = app.graph.add(LiteGraph.createNode("PrimitiveFloat"));
           [number.pos, number.widgets[0].value] = [[400, 600], value[1]];
           number.connect(0, node, node.findInputSlot(value[0]))""",
        [name, value],
    )
    commit(page)


def wired(page):
    """The stack's inputs that a number is linked to, with that number."""
    graph = prompt(page)
    links = {name: own for name, own in inputs_of(page).items() if isinstance(own, list) and name != "model"}
    return {name: graph[source]["inputs"]["value"] for name, (source, _) in links.items()}


def is_marked(page):
    return on_node(page, STACK, "return Boolean(node.has_errors)")


def until_unmarked(page):
    page.wait_for_function("(kind) => !app.graph.findNodesByType(kind)[0].has_errors", arg=STACK)
    expect(page.locator(".weightlift-rows [aria-invalid=true]:visible")).to_have_count(0)


def refused(page):
    """Queue by the keys, and see the server turn the job down."""
    with page.expect_response(lambda reply: reply.url.endswith("/prompt") and reply.request.method == "POST") as reply:
        page.keyboard.press("Control+Enter")
    return reply.value.status == 400


def test_a_typed_strength_is_what_the_keys_queue_and_save(editor, page, request):
    fill_rows(page, FILES[:1])
    write(page, "strength 1", "0.351")
    assert rows_of(page, "strength", "clip_strength") == [(0.351, 0.351)]
    page.keyboard.press("Control+Enter")
    expect_report(page, STACK, r"x0\.35")

    name = f"typed {request.node.callspec.id}"
    write(page, "strength 1", "0.45")
    page.keyboard.press("Control+s")
    page.get_by_role("dialog").get_by_role("textbox").fill(name)
    for strength in (0.45, 0.55):
        with page.expect_request(lambda own: "userdata/workflows" in own.url and own.method == "POST") as sent:
            if strength == 0.55:
                write(page, "strength 1", "0.55")
            page.keyboard.press("Enter" if strength == 0.45 else "Control+s")
        (saved,) = (node for node in json.loads(sent.value.post_data)["nodes"] if node["type"] == STACK)
        assert saved["widgets_values"][2:4] == [strength, strength]
        page.wait_for_timeout(500)


def test_one_undo_takes_back_one_edit_also_after_a_run(page, request):
    fill_rows(page, FILES[:1])
    control(page, "on 1").click()
    page.keyboard.press("Control+z")
    expect(control(page, "on 1")).to_be_checked()
    write(page, "strength 1", "0.5")
    if request.node.callspec.id != "pinned-Nodes 2.0":  # that one sets a node's size itself, and takes it for an edit
        page.keyboard.press("Control+Enter")
        expect_report(page, STACK, r"x0\.50")
    for keys, strength in (("Control+z", "1"), ("Control+Shift+z", "0.5")):
        page.wait_for_timeout(500)
        page.mouse.click(900, 800)
        page.keyboard.press(keys)
        expect(control(page, "strength 1")).to_have_value(strength)


def test_a_click_after_typing_acts_and_a_comma_is_a_point(page):
    fill_rows(page, FILES[:2])
    for number, label in enumerate(("on 2", "move row 2 up", "add a row", "more for row 1"), 5):
        write(page, "strength 1", f"0,{number}")
        control(page, label).click(delay=250)
    expect(control(page, "blocks 1")).to_be_visible()
    expected = [(FILES[1], 0.8, False), (FILES[0], 0.6, True), ("None", 1, True)]
    assert rows_of(page, "lora", "strength", "enabled") == expected
    expect(control(page, "strength 1")).to_have_value("0.8")

    write(page, "strength 1", "1.5x")
    page.keyboard.press("Control+Enter")
    control(page, "blocks 1").click()
    expect(page.get_by_text("strength 1 stays 0.8").last).to_be_visible()
    expect(control(page, "strength 1")).to_have_value("0.8")
    assert rows_of(page, "strength", "clip_strength")[0] == (0.8, 0.8)
    assert on_node(page, STACK, "return node.weightliftPanel") is None

    page.keyboard.type("0-1:1")
    expect(page.get_by_text("For only these, write *:0, other:0, 0-1:1")).to_be_visible()


def test_a_wired_row_says_so_moves_with_its_link_and_keeps_it_in_a_subgraph(page):
    fill_rows(page)
    wire(page, "loras.strength_2", 0.25)
    wire(page, "loras.end_3", 1)
    expect(control(page, "strength 2")).to_have_value("wired")
    expect(page.get_by_text("end wired")).to_be_visible()
    expect(page.get_by_text("CLIP strength 1", exact=True)).to_be_visible()  # it does not follow the link
    control(page, "move row 2 up").click()
    assert wired(page) == {"loras.strength_1": 0.25, "loras.end_3": 1}
    control(page, "remove row 2").click()
    control(page, "add a row").click()
    links = {"loras.strength_1": 0.25, "loras.end_2": 1}
    assert wired(page) == links
    assert rows_of(page, "lora") == [(FILES[1],), (FILES[2],), ("None",)]

    page.evaluate(f"void app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('{STACK}')))")
    assert wired(page) == links
    page.evaluate("app.loadGraphData(app.rootGraph.serialize())")
    assert wired(page) == links
    page.evaluate(f"app.canvas.openSubgraph({INSIDE}, app.rootGraph.nodes.find((node) => node.subgraph))")
    control(page, "move row 1 down").click()
    assert wired(page) == {"loras.strength_2": 0.25, "loras.end_1": 1}
    assert queue(page) == "execution_success"
    expect_report(page, STACK, r"x0\.25", INSIDE)


def test_a_number_is_dragged_to_the_input_that_a_row_adds(page):
    fill_rows(page, FILES[:2])
    control(page, "more for row 2").click()
    control(page, "add an input for row 2").select_option("strength")
    page.evaluate("void Object.assign(app.graph.add(LiteGraph.createNode('PrimitiveFloat')), { pos: [400, 600] })")
    page.wait_for_timeout(1000)
    start = on_node(page, "PrimitiveFloat", "return app.canvasPosToClientPos(node.getOutputPos(0))")
    end = on_node(
        page, STACK, "return app.canvasPosToClientPos(node.getInputPos(node.findInputSlot(value)))", "loras.strength_2"
    )
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=8)
    page.wait_for_timeout(300)
    page.mouse.up()
    expect(control(page, "strength 2")).to_have_value("wired")
    assert list(wired(page)) == ["loras.strength_2"]


def test_a_subgraph_shows_a_rows_input_after_a_move_and_the_table_says_that_its_count_is_wired(page):
    fill_rows(page)
    page.evaluate(f"void app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('{STACK}')))")
    outer = "app.rootGraph.nodes.find((node) => node.subgraph)"
    page.evaluate(f"app.canvas.openSubgraph({INSIDE}, {outer})")
    promote = f"""(name) => {{ const stack = {INSIDE}.findNodesByType('{STACK}')[0];
      {INSIDE}.inputNode.emptySlot.connect(stack.inputs[stack.findInputSlot(name)], stack) }}"""
    control(page, "more for row 2").click()
    control(page, "add an input for row 2").select_option("strength")
    page.evaluate(promote, "loras.strength_2")
    control(page, "move row 2 up").click()
    expect(control(page, "strength 1")).to_have_value("wired")
    assert page.evaluate(f"{outer}.widgets.map((w) => {outer}.isWidgetVisible(w))") == [True]
    page.evaluate(promote, "loras")
    expect(page.get_by_text("The number of rows is wired")).to_be_visible()
    expect(control(page, "remove row 1")).to_be_disabled()


def test_a_link_stays_when_its_number_goes_into_the_subgraph_too(page):
    fill_rows(page)
    wire(page, "loras.strength_3", 0.25)
    page.evaluate("void app.graph.convertToSubgraph(new Set(app.graph.nodes))")
    assert wired(page) == {"loras.strength_3": 0.25}
    page.evaluate("void app.rootGraph.unpackSubgraph(app.rootGraph.nodes[0])")
    assert wired(page) == {"loras.strength_3": 0.25}
    assert rows_of(page, "lora") == [(file,) for file in FILES]


def test_a_released_workflow_keeps_a_link_to_a_row(page):
    saved = json.loads((ROOT / "tests/promises/workflow.json").read_text())
    (stack,) = (node for node in saved["nodes"] if node["type"] == STACK)
    slots = {"loras.strength_3": 21, "loras.clip_strength_2": 22}
    output = {"name": "FLOAT", "type": "FLOAT", "links": list(slots.values())}
    saved["nodes"].append(
        {"id": 20, "type": "PrimitiveFloat", "pos": [0, 0], "outputs": [output], "widgets_values": [0.25]}
    )
    for slot, own in enumerate(stack["inputs"]):
        if own["name"] in slots:
            own["link"] = slots[own["name"]]
            saved["links"].append([own["link"], 20, 0, stack["id"], slot, "FLOAT"])
    page.evaluate("(graph) => app.loadGraphData(graph)", saved | {"last_node_id": 20, "last_link_id": 22})
    assert wired(page) == dict.fromkeys(slots, 0.25)
    page.evaluate("app.graphToPrompt().then((made) => app.loadGraphData(made.workflow))")  # as a picture holds it
    assert wired(page) == dict.fromkeys(slots, 0.25)
    page.evaluate("app.canvas.copyToClipboard(app.graph.nodes); app.graph.clear(); app.canvas.pasteFromClipboard()")
    assert wired(page) == dict.fromkeys(slots, 0.25)


@pytest.mark.parametrize(
    ("label", "bad", "good", "says"),
    [("blocks 2", "0:0,5", "0:0.5", "with a point"), ("start 2", "1", "0", "a start below its end")],
)
def test_a_bad_row_is_refused_as_it_is_queued_and_its_mark_goes_when_it_is_mended(page, label, bad, good, says):
    fill_rows(page, FILES[:2])
    control(page, "more for row 2").click()
    write(page, label, bad)
    assert refused(page)
    expect_report(page, STACK, f"^Row 2 .*{says}")
    expect(page.locator(".weightlift-rows [aria-invalid=true]").get_by_label("LoRA 2")).to_be_visible()
    assert is_marked(page)
    write(page, label, good)
    until_unmarked(page)
    assert queue(page) == "execution_success"


def test_a_renamed_file_is_marked_after_refresh_and_the_picker_starts_at_the_present_one(editor, page):
    long = "a_very_long_name_as_trainers_give_it_wan_14b_rank32_{}_noise_lr0001_bf16_adamw8bit_epoch_000040.safetensors"
    names, folder = [long.format(own) for own in ("high", "low", "mid")], editor.base / "models" / "loras"
    for name in names[:2]:
        shutil.copy(folder / FILES[0], folder / name)
    page.evaluate("app.refreshComboInNodes()")
    fill_rows(page, [*names[:2], FILES[2]])
    for row, word in enumerate(("high", "low"), 1):
        expect(control(page, f"LoRA {row}")).to_contain_text(word)
        expect(control(page, f"LoRA {row}")).to_contain_text("000040")
        assert control(page, f"LoRA {row}").evaluate("(own) => own.scrollHeight <= own.clientHeight + 1")
    control(page, "LoRA 3").click()
    page.locator(".litecontextmenu input").press("Enter")
    assert rows_of(page, "lora")[2] == (FILES[2],)

    (folder / names[1]).rename(folder / names[2])
    page.mouse.click(900, 800)
    page.keyboard.press("r")
    expect(page.get_by_text("This file is not in models/loras")).to_be_visible()
    assert refused(page)
    expect_report(page, STACK, "^Row 2 needs a file")
    control(page, "LoRA 2").click()
    expect(page.locator(".litecontextmenu").get_by_text(names[1])).to_have_count(0)
    page.locator(".litecontextmenu").get_by_text(names[2]).click()
    until_unmarked(page)

    control(page, "remove row 1").dblclick()
    assert rows_of(page, "lora") == [(names[2],), (FILES[2],)]


def test_every_control_has_a_label_and_the_advanced_view_is_short(page, panel):
    fill_rows(page)
    control(page, "more for row 1").click()
    for words in ("CLIP strength", "blocks", "start", "end", "fade"):
        expect(page.locator(".weightlift-rows").get_by_text(words).locator("visible=true")).to_have_count(1)
    control(page, "add an input for row 1").select_option("strength")
    shown = "return node.widgets.filter((w) => node.isWidgetVisible(w)).map((w) => w.label ?? w.name)"
    on_node(page, STACK, "node.toggleAdvanced()")
    assert sorted(on_node(page, STACK, shown)) == ["loras", "mode", "on_unmatched", "strength_1", "weightlift_rows"]
    assert on_node(page, STACK, "return node.computeSize()[1]") < 420
    page.mouse.click(1150, 185)  # its title
    expect(panel.get_by_text("strength_1", exact=True)).to_be_visible()
    expect(panel.get_by_text("weightlift_")).to_have_count(0)


def test_each_help_page_fits_its_panel(page, panel):
    for kind in (path.stem for path in (ROOT / "web" / "docs").glob("*.md")):
        page.evaluate(
            """(kind) => { const node = app.graph.add(LiteGraph.createNode(kind));
                           node.pos = [0, 2000]; app.canvas.selectItems([node]) }""",
            kind,
        )
        panel.get_by_text("Info", exact=True).click()
        title = (ROOT / "web" / "docs" / f"{kind}.md").read_text().splitlines()[0].removeprefix("# ")
        help_page = panel.get_by_role("heading", name=title, exact=True, level=1).locator("..")
        assert help_page.evaluate(
            "(own) => [own, ...own.querySelectorAll('*')].every((e) => e.scrollWidth <= e.clientWidth + 1)"
        ), kind


def test_searches_find_our_nodes(page):
    wanted = {
        "gguf": "Load Sharded Checkpoint",
        "quantization": "FP8 Optimize",
        "int8": "FP8 Optimize",
        "4-bit": "FP8 Optimize",
        "out of memory": "Block Offload Loader",
    }
    page.mouse.dblclick(900, 800)
    for words, title in wanted.items():
        page.get_by_placeholder("Add a node...").fill(words)
        expect(page.locator("#results-list").get_by_text(title, exact=True)).to_be_visible()
    page.keyboard.press("Escape")
