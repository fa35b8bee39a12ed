// The values of Apply LoRA Stack's rows. They live in the editor's own widgets, so links and the API form work as usual.
import { app } from "../../scripts/app.js";
import { STACK, after, fitHeight, isLinked, widgetOf } from "./common.js";

export const MOST_ROWS = 16;
export const OFF = "None";
export const DEFAULTS = { lora: OFF, strength: 1, clip_strength: 1, blocks: "", enabled: true, start: 0, end: 1, fade: "none" };
export const TITLES = {
  lora: "LoRA",
  strength: "strength",
  clip_strength: "CLIP strength",
  blocks: "blocks",
  enabled: "on",
  start: "start",
  end: "end",
  fade: "fade",
};
const FIELDS = Object.keys(DEFAULTS);
const ADDED_LATER = ["enabled", "start", "end", "fade"];

export const nameOf = (field, row) => `loras.${field}_${row}`;
export const countOf = (node) => Number(widgetOf(node, "loras")?.value ?? 0);

export function readRows(node) {
  const read = (row) => FIELDS.map((field) => [field, widgetOf(node, nameOf(field, row))?.value ?? DEFAULTS[field]]);
  return Array.from({ length: countOf(node) }, (_, index) => Object.fromEntries(read(index + 1)));
}

// The rows in a new order, given by their present numbers, each with its values and its links. Any other number is new.
export function reorder(node, numbers) {
  const rows = readRows(node);
  const links = rows.map((_, index) => FIELDS.map((field) => unlink(node, field, index + 1, numbers[index] !== index + 1)));
  node.weightliftRows.remembered.clear();
  if (numbers.length !== rows.length) widgetOf(node, "loras").value = String(numbers.length);
  node.weightliftRows.remembered.clear();
  node.weightliftRows.offered.clear();
  numbers.forEach((old, index) => {
    for (const field of FIELDS) change(node, widgetOf(node, nameOf(field, index + 1)), (rows[old - 1] ?? DEFAULTS)[field]);
    links[old - 1]?.forEach((relink) => relink?.(index + 1));
  });
  noteStrengths(node);
  node.weightliftFold();
}

// Takes a link off a row that moves, and gives a function that puts it on the same input of another row.
function unlink(node, field, row, moves) {
  const [graph, slotOf] = [node.graph, (own) => node.findInputSlot(nameOf(field, own))];
  const link = moves && isLinked(node, nameOf(field, row)) && node.getInputLink(slotOf(row));
  if (!link) return undefined;
  const { origin_slot: slot, parentId: reroute } = link;
  const origin = graph.getNodeById(link.origin_id);
  node.disconnectInput(slotOf(row), true);
  if (origin) return (own) => origin.connect(slot, node, slotOf(own), reroute);
  return (own) => {
    offerInput(node, field, own); // a subgraph's input is as visible as the widget is when they are linked
    graph.inputNode.slots[slot].connect(node.inputs[slotOf(own)], node, reroute);
  };
}

// Shows a row's own input on the node, for a link.
export function offerInput(node, field, row) {
  node.weightliftRows.offered.add(nameOf(field, row));
  node.weightliftFold();
}

// As the editor sets a widget, so that it takes back its marks, such as for a missing file.
function change(node, widget, value) {
  const before = widget.value;
  widget.value = value;
  if (value !== before) node.onWidgetChanged?.(widget.name, value, before, widget);
}

export function setField(node, field, row, value) {
  const widget = widgetOf(node, nameOf(field, row));
  const { round } = widget.options;
  change(node, widget, value);
  widget.options.round = 0; // what is typed runs, with all its decimals
  widget.callback?.(value);
  widget.options.round = round;
}

// The CLIP strength follows the model's in the rows where they were equal when it was last set or loaded.
function noteStrengths(node) {
  node.weightliftRows.follows = readRows(node).map((row) => row.strength === row.clip_strength);
}

function followStrength(node, widget) {
  const [, field, row] = widget.name.match(/^loras\.(strength|clip_strength)_(\d+)$/) ?? [];
  if (field === "clip_strength") after(widget, "callback", () => noteStrengths(node));
  if (field !== "strength") return;
  after(widget, "callback", () => {
    if (node.weightliftRows.follows[row - 1] ?? true) widgetOf(node, nameOf("clip_strength", row)).value = widget.value;
  });
}

// The server sends the files and the tooltips with the first count alone.
function completeDefinition(definition) {
  const counts = definition?.input.required.loras[1].options ?? [];
  const inputsOf = ({ inputs }) => Object.entries({ ...inputs.required, ...inputs.optional });
  const first = Object.fromEntries(counts.slice(0, 1).flatMap(inputsOf));
  for (const [name, [type, spec]] of counts.flatMap(inputsOf)) {
    const { options, tooltip } = first[name.replace(/\d+$/, "1")][1];
    Object.assign(spec, { tooltip }, options && { options }, type === "FLOAT" && { step: 0.01 });
  }
  return first.lora_1?.[1].options;
}

// Nodes 2.0 validates every count's rows, with their files, for each widget that it draws, which takes seconds an edit.
// It reads a copy of the definition that builds no widgets, so that one can go without them.
function withoutRows(definition) {
  const { required } = definition.input;
  const [type, spec] = required.loras;
  const options = spec.options.map(({ key }) => ({ key, inputs: {} }));
  return { ...definition, input: { ...definition.input, required: { ...required, loras: [type, { ...spec, options }] } } };
}

// A workflow lists its values by position, and older ones have no place for the rows' later inputs.
function withLaterInputs(saved) {
  const values = saved.widgets_values;
  const count = Array.isArray(values) ? Number(values[0]) : 0;
  if (!count || values.length >= 1 + FIELDS.length * count) return saved;
  const added = Array.from({ length: count }, () => ADDED_LATER.map((field) => DEFAULTS[field])).flat();
  const at = 1 + (FIELDS.length - ADDED_LATER.length) * count;
  return { ...saved, widgets_values: [...values.slice(0, at), ...added, ...values.slice(at)] };
}

// Saved links go by their inputs' places, so the saved rows must be there first. The node is out of its graph for that,
// or the editor would take each link for that of a one-row stack's input in the same place, and move it along.
function makeSavedRows(node, count) {
  const [widget, graph] = [widgetOf(node, "loras"), node.graph];
  if (!widget.options.values.includes(count)) return;
  node.graph = null;
  try {
    widget.value = count;
  } finally {
    node.graph = graph;
  }
}

// The editor builds all rows anew when their count changes, with defaults or with what that count last had. It ends by
// arranging the node, and then the rows get their present values back.
function keepValues(node) {
  const state = node.weightliftRows;
  function adopt(widget) {
    if (!widget.name.startsWith("loras.")) return widget;
    if (widget.name.startsWith("loras.lora_") && state.files) widget.options.values = state.files;
    followStrength(node, widget);
    after(widget, "onRemove", () => {
      state.remembered.set(widget.name, widget.value);
      state.rebuilding = true;
    });
    return widget;
  }
  node.widgets.forEach(adopt);
  const addWidget = node.addWidget;
  node.addWidget = (...values) => {
    state.rebuilding = true;
    return adopt(addWidget.apply(node, values));
  };
  const arrange = node.arrange;
  node.arrange = () => {
    if (state.rebuilding && !state.loading) {
      state.rebuilding = false;
      for (const widget of node.widgets.filter(({ name }) => name.startsWith("loras."))) {
        widget.value = state.remembered.get(widget.name) ?? DEFAULTS[widget.name.match(/\.(\w+)_\d+$/)[1]];
      }
      node.weightliftFold?.();
      fitHeight(node, true); // it grew for each widget before that was folded
    }
    return arrange.call(node);
  };
  const configure = node.configure;
  node.configure = (saved) => {
    state.loading = true;
    try {
      makeSavedRows(node, String(saved.widgets_values?.[0] ?? ""));
      configure.call(node, withLaterInputs(saved));
    } finally {
      state.loading = state.rebuilding = false;
      state.remembered.clear();
    }
    if (saved.size) node.setSize([saved.size[0], saved.size[1]]);
    fitHeight(node);
    noteStrengths(node);
  };
}

app.registerExtension({
  name: "weightlift.rows",
  beforeRegisterNodeDef(_, definition) {
    if (definition.name === STACK) completeDefinition(definition);
  },
  beforeRegisterVueAppNodeDefs(definitions) {
    const at = definitions.findIndex(({ name }) => name === STACK);
    if (at >= 0) definitions[at] = withoutRows(definitions[at]);
  },
  nodeCreated(node) {
    if (node.comfyClass !== STACK) return;
    // The editor sorts the counts, so a new stack would start with no row. A saved count is set after this.
    widgetOf(node, "loras").value = "1";
    node.weightliftRows = { remembered: new Map(), offered: new Set(), follows: [] };
    keepValues(node);
    // After Clear Workflow, editors up to 1.47 give a new node the count of the last one with its id, but not the rows.
    after(node, "onAdded", () => {
      if (countOf(node) && !widgetOf(node, nameOf("lora", countOf(node)))) widgetOf(node, "loras").value = "1";
    });
    node.refreshComboInNode = (definitions) => {
      const files = (node.weightliftRows.files = completeDefinition(definitions[STACK]));
      for (const { name, options } of node.widgets) if (name.startsWith("loras.lora_")) options.values = files;
    };
  },
});
