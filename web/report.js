// Shows each Weightlift node's report on the node.
import { app } from "../../scripts/app.js";
import { element, fitHeight, isOurs, keepUpToDate, ourNodes, replaceStale } from "./common.js";
import { followRuns, reportsHere } from "./runs.js";

const TIERS = { device: "#3fb68b", "pinned RAM": "#4c9be8", RAM: "#7d86d8", disk: "#e0a23b" };
const FAILED = "color-mix(in srgb, #f0352b 70%, var(--input-text))";
const FADED = "0.4";
const LINE_HEIGHT = 15;
const TALLEST = 320;
const NARROWEST = 440;

function drawStrip({ label, cells }) {
  const strip = element("div", "margin-top:4px");
  const caption = strip.appendChild(element("div", "opacity:.75;overflow:hidden;white-space:nowrap", label));
  const row = strip.appendChild(element("div", "display:flex;gap:1px;height:10px"));
  row.className = "weightlift-strip";
  for (const { kind, shade, tip } of cells) {
    const cell = row.appendChild(element("div", "flex:1"));
    cell.style.background = TIERS[kind] ?? `rgba(76, 155, 232, ${0.1 + 0.9 * Number(shade)})`;
    cell.title = tip;
  }
  for (const [kind, colour] of Object.entries(TIERS)) {
    if (cells.some((cell) => cell.kind === kind)) caption.append(element("span", `color:${colour}`, `  ■ ${kind === "device" ? "GPU" : kind}`));
  }
  return strip;
}

function addPanel(node) {
  const box = element("div", "overflow:auto;color:var(--input-text)");
  box.className = "weightlift-panel";
  const content = box.appendChild(element("div", `font:11px/${LINE_HEIGHT}px monospace;white-space:pre-wrap`));
  content.className = "weightlift-report";
  const panel = { box, content, height: 0 };
  const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => panel.height };
  options.getMaxHeight = () => (node.imgs?.length ? panel.height : Infinity);
  node.addDOMWidget("weightlift_report", "weightlift_report", box, options).serialize = false;
  return panel;
}

function show(node, report) {
  const panel = (node.weightliftPanel ??= addPanel(node));
  replaceStale(node, panel.box);
  panel.content.style.opacity = report?.faded ? FADED : "";
  // The editor adds a widget for a picture once that has loaded, and makes no room for it.
  if (panel.widgets !== node.widgets.length) fitHeight(node);
  panel.widgets = node.widgets.length;
  if (panel.shown === report) return;
  panel.shown = report;
  const text = report?.text ?? "";
  const strips = (report?.strips ?? []).filter((strip) => strip.cells.length);
  panel.content.style.color = report?.failed ? FAILED : "";
  panel.content.replaceChildren(element("div", "overflow-wrap:anywhere", text), ...strips.map(drawStrip));

  // The page may not have laid the panel out yet, so its height comes from the text.
  const columns = Math.floor((node.size[0] - 30) / 6.7);
  const lines = text.split("\n").reduce((sum, line) => sum + Math.ceil((line.length + 4) / columns), 0);
  panel.height = report ? Math.min((lines + 2 * strips.length) * LINE_HEIGHT + 24, TALLEST) : 0;
  fitHeight(node);
}

// A node in a subgraph that is used several times shows an error if it has one, and otherwise its latest report.
function showAll() {
  const reports = reportsHere();
  const chosen = new Map();
  for (const [node, id] of ourNodes()) {
    const report = reports.get(id)?.type === node.comfyClass ? reports.get(id) : undefined;
    const rank = (own) => (own ? own.number + (own.failed && !own.faded ? 1e9 : 0) : -1);
    if (!chosen.has(node) || rank(report) > rank(chosen.get(node))) chosen.set(node, report);
  }
  for (const [node, report] of chosen) if (report || node.weightliftPanel) show(node, report);
}

app.registerExtension({
  name: "weightlift.report",
  setup() {
    followRuns(showAll);
    keepUpToDate(showAll);
  },
  nodeCreated(node) {
    if (isOurs(node)) node.setSize([Math.max(node.size[0], NARROWEST), node.size[1]]);
  },
});
