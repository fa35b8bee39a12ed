// Keeps each report with the workflow tab and the node whose run made it. The editor gives outputs to the tab in front.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { keepUpToDate, ourNodes } from "./common.js";

const reportsByTab = new WeakMap();
const queuedTabs = new Map(); // by workflow id, which is all that the server knows of a tab
const SAVE_LORA = "WeightliftSaveLora";
const refreshedFor = new Set();
const seen = new Set();
let recorded = 0;

const frontTab = () => app.extensionManager.workflow.activeWorkflow;
const frontId = () => (app.rootGraph ?? app.graph).id;

function reportsOf(tab) {
  if (tab && !reportsByTab.has(tab)) reportsByTab.set(tab, new Map());
  return reportsByTab.get(tab) ?? new Map();
}

export const reportsHere = () => reportsOf(frontTab());

function record(reports, id, type, text, more = {}) {
  if (!type?.startsWith("Weightlift") || typeof text !== "string") return;
  reports.set(String(id), { type, text, number: ++recorded, ...more });
}

// A saved LoRA can be picked at once. A cached run sends its report again, and has written nothing.
function refreshOnce(report) {
  if (!refreshedFor.has(report)) app.refreshComboInNodes();
  refreshedFor.add(report);
}

// The editor takes back only its own kinds of refusal when their input changes, and not one that a node has worded.
export function forgetFailure(node) {
  const errors = app.extensionManager.lastNodeErrors;
  for (const [own, id] of ourNodes()) {
    if (own !== node) continue;
    if (reportsHere().get(id)?.failed) reportsHere().delete(id);
    if (errors?.[id]) delete errors[id], (node.has_errors = false);
  }
}

const typesHere = () => new Map([...ourNodes()].map(([node, id]) => [id, node.comfyClass]));

// The tab that queued a job, and the types of its nodes as they were then.
async function originOf(job) {
  const get = (route) => api.fetchApi(route).then((reply) => reply.json());
  const running = (await get("/queue")).queue_running.find((entry) => entry[1] === job);
  const [, , graph, extra] = running ?? (await get(`/history/${job}`))[job]?.prompt ?? [];
  const id = extra?.extra_pnginfo?.workflow?.id;
  const types = new Map(Object.entries(graph ?? {}).map(([node, { class_type }]) => [node, class_type]));
  return { tab: queuedTabs.get(id)?.tab ?? (id === frontId() ? frontTab() : undefined), types };
}

export function followRuns(changed) {
  let job;
  let submitted;

  // With one tab there is nothing to ask, and a report shows at once.
  function onEvent(name, handle) {
    api.addEventListener(name, ({ detail }) => {
      if (job?.id !== detail.prompt_id) {
        const tabs = new Set([...queuedTabs.values()].map(({ tab }) => tab));
        const known = tabs.size === 1 ? [...queuedTabs.values()].at(-1) : undefined;
        job = { id: detail.prompt_id, known, asked: known ?? originOf(detail.prompt_id).catch(() => ({})) };
      }
      if (detail.output?.weightlift_strips) seen.add(detail.output.text[0]);
      const apply = ({ tab, types }) => (handle(reportsOf(tab), detail, types), changed());
      if (job.known) apply(job.known);
      else job.asked.then(apply);
    });
  }

  // A report fades when a job starts, and comes back once that job has run its node or found it in the cache.
  onEvent("execution_start", (reports) => reports.forEach((report) => (report.faded = true)));
  onEvent("execution_cached", (reports, { nodes }) => {
    for (const report of nodes.map((id) => reports.get(id))) if (report && !report.failed) report.faded = false;
  });
  onEvent("executed", (reports, { node, output }, types) => {
    record(reports, node, types?.get(node), output?.text?.[0], { strips: output?.weightlift_strips });
    if (types?.get(node) === SAVE_LORA) refreshOnce(output?.text?.[0]);
  });
  onEvent("execution_error", (reports, { node_id, node_type, exception_message }) => {
    record(reports, node_id, node_type, exception_message.trim(), { failed: true });
  });

  api.addEventListener("promptQueueing", () => {
    queuedTabs.delete(frontId());
    queuedTabs.set(frontId(), { tab: frontTab(), types: typesHere() });
    submitted = { tab: frontTab(), before: app.extensionManager.lastNodeErrors };
  });
  // A job that the server turns down, as for a missing file, has no event.
  keepUpToDate(() => {
    const errors = app.extensionManager.lastNodeErrors;
    if (!errors || !submitted || errors === submitted.before || submitted.tab !== frontTab()) return;
    submitted = undefined;
    reportsHere().forEach((report) => (report.faded = true));
    for (const [id, { class_type, errors: own }] of Object.entries(errors)) {
      const text = [...new Set(own.map(({ message, details }) => details?.replace(/^\w+ - /, "") || message))].join("\n");
      record(reportsHere(), id, class_type, text, { failed: true });
    }
  });
}

app.registerExtension({
  name: "weightlift.runs",
  // A job that is opened from the history brings its outputs. Those of this page's own runs have their place already.
  onNodeOutputsUpdated(outputs) {
    const types = typesHere();
    for (const [id, output] of Object.entries(outputs)) {
      const text = output?.text?.[0];
      if (seen.has(text) || reportsHere().has(id)) continue;
      record(reportsHere(), id, types.get(id), text, { strips: output?.weightlift_strips });
    }
  },
});
