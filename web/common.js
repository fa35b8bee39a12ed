// What the pack's scripts share. Text from files goes only into textContent, never into markup.
import { app } from "../../scripts/app.js";

export const STACK = "WeightliftApplyLoraStack";
const TICK_MS = 200;

export const isOurs = (node) => Boolean(node?.comfyClass?.startsWith("Weightlift"));
export const widgetOf = (node, name) => node.widgets?.find((widget) => widget.name === name);
export const isLinked = (node, name) => node.inputs?.some((input) => input.name === name && input.link != null);

export function element(tag, style, text = "") {
  const made = document.createElement(tag);
  made.style.cssText = style;
  made.textContent = text;
  return made;
}

// Runs `then` after the object's own method, whether it has one or not.
export function after(object, method, then) {
  const own = object[method];
  object[method] = function (...values) {
    const result = own?.apply(this, values);
    then.apply(this, values);
    return result;
  };
}

// Each of our nodes with its id in a job: that of every subgraph around it, and its own.
export function* ourNodes(graph = app.rootGraph ?? app.graph, prefix = "") {
  for (const node of graph?.nodes ?? []) {
    if (isOurs(node)) yield [node, `${prefix}${node.id}`];
    else if (node.subgraph) yield* ourNodes(node.subgraph, `${prefix}${node.id}:`);
  }
}

// Undo, tabs, subgraphs and other packs all change nodes without an event that every editor has.
export function keepUpToDate(update) {
  setInterval(update, TICK_MS);
}

export function fitHeight(node, shrink = false) {
  const [needed, before] = [node.computeSize()[1], ownHeight(node)];
  if (needed > node.size[1] || (shrink && needed < node.size[1])) {
    node.setSize([node.size[0], needed]);
    node.weightliftFitted = { from: Math.min(before, needed), to: needed };
  }
  node.setDirtyCanvas(true, true);
}

// Without what it grew by itself, as for a report. That is no edit, so it is neither saved nor undone.
export function ownHeight(node) {
  const { from, to } = node.weightliftFitted ?? {};
  return node.size[1] === to ? from : node.size[1];
}

// After an undo or a change of tab, Nodes 2.0 goes on showing the element of the earlier node with the same id.
export function replaceStale(node, box) {
  if (box.isConnected || node.graph !== app.canvas.graph) return;
  document.querySelector(`[data-node-id="${CSS.escape(String(node.id))}"] .${box.className}`)?.replaceWith(box);
}
