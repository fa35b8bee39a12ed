// Shows each Weightlift node's report on the node. Reports hold text from files, so nothing here sets markup.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const TIERS = { device: "#3fb68b", "pinned RAM": "#4c9be8", RAM: "#7d86d8", disk: "#e0a23b" };
const FAILED = "#ff7b72";
const FADED = "0.4";
const LINE_HEIGHT = 15;
const TALLEST = 320;
const NARROWEST = 440;

function element(tag, style, text = "") {
  const made = document.createElement(tag);
  made.style.cssText = style;
  made.textContent = text;
  return made;
}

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
    if (cells.some((cell) => cell.kind === kind)) caption.append(element("span", `color:${colour}`, `  ■ ${kind}`));
  }
  return strip;
}

function addPanel(node) {
  const box = element("div", "overflow:auto;color:var(--input-text)");
  const content = box.appendChild(element("div", `font:11px/${LINE_HEIGHT}px monospace;white-space:pre-wrap`));
  content.className = "weightlift-report";
  const panel = { content, height: 0 };
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => panel.height };
  node.addDOMWidget("weightlift_report", "weightlift_report", box, options).serialize = false;
  return panel;
}

function show(node, output, colour = "") {
  const [report] = output?.text ?? [];
  if (report === undefined || !node?.comfyClass?.startsWith("Weightlift")) return;
  const strips = (output.weightlift_strips ?? []).filter((strip) => strip.cells.length);
  const panel = (node.weightliftPanel ??= addPanel(node));
  Object.assign(panel.content.style, { color: colour, opacity: "" });
  panel.content.replaceChildren(element("div", "overflow-wrap:anywhere", report), ...strips.map(drawStrip));

  // The page may not have laid the panel out yet, so its height comes from the text.
  const width = Math.max(node.size[0], NARROWEST);
  const columns = Math.floor((width - 30) / 6.7);
  const lines = report.split("\n").reduce((sum, line) => sum + Math.ceil((line.length + 4) / columns), 0);
  panel.height = Math.min((lines + 2 * strips.length) * LINE_HEIGHT + 24, TALLEST);
  node.setSize([width, Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

// A report fades when a job starts, and comes back once that job has run its node or found it in the cache.
function fade(nodes, opacity) {
  for (const node of nodes) if (node?.weightliftPanel) node.weightliftPanel.content.style.opacity = opacity;
}

app.registerExtension({
  name: "weightlift.report",
  setup() {
    api.addEventListener("execution_start", () => fade(app.graph.nodes, FADED));
    api.addEventListener("execution_cached", ({ detail }) => {
      fade(app.graph.nodes.filter((node) => detail.nodes.includes(String(node.id))), "");
    });
    api.addEventListener("execution_error", ({ detail }) => {
      const node = app.graph.getNodeById(detail.node_id);
      if (node?.comfyClass === detail.node_type) show(node, { text: [detail.exception_message.trim()] }, FAILED);
    });
  },
  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Weightlift")) return;
    node.setSize([Math.max(node.size[0], NARROWEST), node.size[1]]);
    const executed = node.onExecuted;
    node.onExecuted = function (output) {
      executed?.apply(this, arguments);
      show(this, output);
    };
  },
  // Switching between workflow tabs restores outputs without running anything.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) show(app.graph.getNodeById(id), output);
  },
});
