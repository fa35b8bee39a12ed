// Apply LoRA Stack's rows as a table. It holds no value: each key goes straight into the editor's own widget, and the
// controls stay in place and are only brought up to date, so that no click or key falls between two drawings.
import { app } from "../../scripts/app.js";
import { STACK, element, fitHeight, isLinked, keepUpToDate, ourNodes, replaceStale, widgetOf } from "./common.js";
import { button, choice, labelled, line, LINE, numberField, textField } from "./controls.js";
import { DEFAULTS, MOST_ROWS, OFF, TITLES, countOf, nameOf, offerInput, readRows, reorder, setField } from "./rows.js";
import { forgetFailure, reportsHere } from "./runs.js";

const MARGIN = 22;
const BESIDE_NAME = 215; // pixels
const LETTER = 5.6;
const FAILED = "#f0352b";
const BOUNDS = { strength: [-100, 100], clip_strength: [-100, 100], start: [0, 1], end: [0, 1] };
const ONLY_ONES = /^\s*([^:=,;]+[:=]\s*1(\.0*)?\s*([,;]\s*|$))+$/;

const isSame = (file, other) => file.replaceAll("\\", "/") === String(other).replaceAll("\\", "/");

function recordEdit() {
  const tracker = app.extensionManager.workflow.activeWorkflow?.changeTracker;
  (tracker?.captureCanvasState ?? tracker?.checkState)?.call(tracker); // so that it is saved, and can be undone
}

// What would stop the job, as far as the page can tell.
function faultOf(row, files, wired) {
  if (!row.enabled || row.lora === OFF) return "";
  const isListed = files.includes(row.lora) || files.some((file) => isSame(file, row.lora));
  if (!wired("lora") && !isListed) return "This file is not in models/loras.";
  return !wired("start") && !wired("end") && row.start >= row.end ? "It must start before it ends." : "";
}

function remarkOn(row, wired) {
  if (!wired("blocks") && ONLY_ONES.test(row.blocks)) {
    return `Other blocks keep 1. For only these, write *:0, other:0, ${row.blocks.trim()}`;
  }
  const isApart = { clip_strength: wired("strength") || row.clip_strength !== row.strength };
  const fields = ["clip_strength", "blocks", "start", "end", "fade"];
  const shown = fields.filter((field) => wired(field) || (isApart[field] ?? row[field] !== DEFAULTS[field]));
  return shown.map((field) => `${TITLES[field]} ${wired(field) ? "wired" : row[field]}`).join(", ");
}

// A name that is too long keeps its end, and the place where it differs from the other rows'.
function shortened(name, others, room) {
  if (name.length <= room) return name;
  const alike = (other) => [...name].findIndex((letter, at) => letter !== other[at]);
  const [half, differs] = [Math.floor(room / 2) - 2, Math.max(0, ...others.map(alike))];
  const from = Math.max(Math.min(differs - 8, name.length - 2 * half), 0);
  return `${from ? "…" : ""}${name.slice(from, from + half)}${from + 2 * half < name.length ? "…" : ""}${name.slice(-half)}`;
}

function pickFile(node, number, event, set) {
  const { value, options } = widgetOf(node, nameOf("lora", number));
  LGraphCanvas.active_canvas ??= app.canvas; // for the search box that the editor puts on a dark menu
  const files = [...options.values].sort((one, other) => isSame(other, value) - isSame(one, value));
  new LiteGraph.ContextMenu(files, { event, className: "dark", callback: set }); // it selects the first
}

function makeRow(node, number) {
  const table = node.weightliftTable;
  const changed = () => (forgetFailure(node), update(node));
  const set = (field) => (value) => (setField(node, field, number, value), changed());
  const setOnce = (field) => (value) => (set(field)(value), recordEdit());
  const title = (field) => `${TITLES[field]} ${number}`;
  const numeric = (field, width) => numberField(title(field), BOUNDS[field], set(field), recordEdit, width);
  // The second click of a double click would hit the row that has moved here.
  const rearrange = (order) => (event) => {
    if (event.detail > 1) return;
    const numbers = order(Array.from({ length: countOf(node) }, (_, index) => index + 1));
    table.opened = new Set(numbers.flatMap((old, index) => (table.opened.has(old) ? [index + 1] : [])));
    reorder(node, numbers);
    changed();
    recordEdit();
  };
  const swap = (other) => rearrange((numbers) => numbers.with(number - 1, other).with(other - 1, number));
  const toggle = () => (table.opened.delete(number) || table.opened.add(number), update(node));
  const offer = (field) => (offerInput(node, field, number), (wire.value = ""));
  const fields = {
    enabled: Object.assign(element("input", "flex:none;width:16px;margin:0"), { type: "checkbox" }),
    lora: button("", title("lora"), (event) => pickFile(node, number, event, setOnce("lora"))),
    strength: numeric("strength", 58),
    clip_strength: numeric("clip_strength", 50),
    blocks: textField(title("blocks"), "all", set("blocks"), recordEdit),
    start: numeric("start", 42),
    end: numeric("end", 42),
    fade: choice(title("fade"), { none: "none", in: "in", out: "out" }, setOnce("fade")),
  };
  fields.enabled.ariaLabel = fields.enabled.title = title("enabled");
  fields.enabled.onchange = () => setOnce("enabled")(fields.enabled.checked);
  fields.enabled.onclick = (event) => event.detail && fields.enabled.blur(); // the editor takes no Undo from an input
  fields.lora.style.cssText += "flex:1;overflow:hidden;text-align:left;word-break:break-all;line-height:10px";
  const wire = choice(`add an input for row ${number}`, { "": "add an input…", ...TITLES }, offer);
  const [up, down] = [-1, 1].map((by) => {
    return button(by < 0 ? "↑" : "↓", `move row ${number} ${by < 0 ? "up" : "down"}`, swap(number + by));
  });
  const remove = rearrange((numbers) => numbers.filter((other) => other !== number));
  const [more, cross] = [button("⋯", `more for row ${number}`, toggle), button("✕", `remove row ${number}`, remove)];
  const of = (field) => labelled(TITLES[field], fields[field]);
  const lines = {
    main: line(fields.enabled, fields.lora, fields.strength, more, up, down, cross),
    where: line(of("clip_strength"), of("blocks")),
    when: line(of("start"), of("end"), of("fade"), wire),
    remark: line(),
  };
  for (const own of [lines.where, lines.when, lines.remark]) own.style.cssText += "padding-left:19px;font-size:11px";
  lines.remark.style.cssText += "overflow:hidden;line-height:12px";
  const box = element("div", "border-radius:4px");
  box.append(...Object.values(lines));
  return { box, lines, fields, up, down, cross };
}

// Gives how many lines the row has.
function updateRow(node, rows, number, failedRow) {
  const [row, { box, lines, fields, up, down, cross }] = [rows[number - 1], node.weightliftTable.rows[number - 1]];
  const wired = (field) => isLinked(node, nameOf(field, number));
  for (const [field, control] of Object.entries(fields)) {
    if (wired(field) && !control.disabled) getSelection().removeAllRanges(); // or Copy would go to the dead field
    control.disabled = wired(field);
    if (field === "enabled") Object.assign(control, { checked: row.enabled, indeterminate: control.disabled });
    else if (field !== "lora") control.show(control.disabled ? "wired" : row[field]);
  }
  const plain = ({ lora }) => String(lora).replace(/\.safetensors$/, "");
  const room = Math.floor((node.size[0] - BESIDE_NAME) / LETTER);
  const file = shortened(plain(row), rows.map(plain), 2 * room);
  const name = wired("lora") ? "wired" : row.lora === OFF ? "Pick a LoRA" : file;
  if (fields.lora.textContent !== name) fields.lora.textContent = name;
  fields.lora.title = row.lora;
  fields.lora.style.fontSize = name.length > 0.8 * room ? "10px" : "";
  [up.disabled, down.disabled, cross.disabled] = [number === 1, number === rows.length, isLinked(node, "loras")];
  for (const own of [up, down, cross]) own.style.opacity = own.disabled ? 0.35 : 1;

  const isOpen = node.weightliftTable.opened.has(number);
  const fault = faultOf(row, widgetOf(node, nameOf("lora", number)).options.values, wired);
  const remark = fault || (isOpen && !ONLY_ONES.test(row.blocks) ? "" : remarkOn(row, wired));
  if (lines.remark.textContent !== remark) lines.remark.textContent = remark;
  const shown = { main: true, where: isOpen, when: isOpen, remark: Boolean(remark) };
  for (const [own, isShown] of Object.entries(shown)) lines[own].style.display = isShown ? "flex" : "none";
  box.style.opacity = row.enabled || wired("enabled") ? 1 : 0.5;
  box.ariaInvalid = String(Boolean(fault) || failedRow === number);
  box.style.outline = box.ariaInvalid === "true" ? `1px solid ${FAILED}` : "";
  return Object.values(shown).filter(Boolean).length;
}

function update(node) {
  const [table, rows] = [node.weightliftTable, readRows(node)];
  replaceStale(node, table.box);
  while (table.rows.length > rows.length) table.rows.pop().box.remove();
  while (table.rows.length < rows.length) {
    table.rows.push(makeRow(node, table.rows.length + 1));
    table.adding.before(table.rows.at(-1).box);
  }
  const report = reportsHere().get(table.id);
  const failedRow = report?.failed && !report.faded ? Number(report.text.match(/^Row (\d+) /)?.[1]) : 0;
  const lines = rows.reduce((sum, _, index) => sum + updateRow(node, rows, index + 1, failedRow), 1);
  const [add, isCounted] = [table.adding.firstChild, isLinked(node, "loras")];
  const words = isCounted ? "The number of rows is wired: only that many run" : "+ Add LoRA";
  if (add.textContent !== words) add.textContent = words;
  add.disabled = rows.length >= MOST_ROWS || isCounted;
  const [before, height] = [table.height, lines * LINE + MARGIN];
  table.height = height;
  if (height !== before) fitHeight(node, height < before);
}

app.registerExtension({
  name: "weightlift.table",
  setup() {
    keepUpToDate(() => {
      for (const [node, id] of ourNodes()) if (node.weightliftTable) (node.weightliftTable.id = id), update(node);
    });
  },
  nodeCreated(node) {
    if (node.comfyClass !== STACK) return;
    const box = element("div", "font:12px sans-serif;color:var(--input-text)");
    box.className = "weightlift-rows";
    box.addEventListener("pointerdown", (event) => event.stopPropagation());
    const add = button("", "add a row", () => {
      reorder(node, Array.from({ length: countOf(node) + 1 }, (_, index) => index + 1));
      update(node);
      recordEdit();
    });
    add.style.flex = 1;
    const adding = box.appendChild(line(add));
    const table = (node.weightliftTable = { box, adding, rows: [], height: 2 * LINE + MARGIN, opened: new Set() });
    const height = () => table.height;
    const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: height, getMaxHeight: height };
    node.addDOMWidget("weightlift_rows", "weightlift_rows", box, options).serialize = false;
  },
});
