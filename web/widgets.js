// What the editor leaves undone for our nodes' widgets.
import { app } from "../../scripts/app.js";
import { applyTextReplacements } from "../../scripts/utils.js";
import { after, fitHeight, isLinked, isOurs, keepUpToDate, ourNodes, ownHeight, widgetOf } from "./common.js";

// An advanced input is folded while it has its default and no link, so nothing that applies is out of sight. The table
// shows the LoRA rows, so their own inputs are on the node only for a link, and otherwise in the side panel.
function tierOf(node, widget) {
  if (widget.name.startsWith("loras.")) {
    return isLinked(node, widget.name) || node.weightliftRows?.offered.has(widget.name) ? "shown" : "never";
  }
  const spec = node.constructor.nodeData?.input?.optional?.[widget.name]?.[1];
  if (!spec?.advanced) return undefined;
  return widget.value === spec.default && !isLinked(node, widget.name) ? "advanced" : "shown";
}

function fold(node) {
  let changed = false;
  for (const widget of node.widgets ?? []) {
    const tier = tierOf(node, widget);
    if (widget.weightliftTier === tier) continue;
    widget.weightliftTier = tier;
    widget.options.advanced = widget.advanced = tier === "advanced";
    if (widget.visibility) {
      const panel = tier !== "never" ? tier : /\.(lora|strength)_/.test(widget.name) ? "shown" : "never";
      Object.assign(widget.visibility.surfaces, { canvas: tier, vueNode: tier, panel });
    } else {
      widget.options.hidden = widget.hidden = tier === "never";
    }
    changed = true;
  }
  if (!changed) return;
  // In editors without `visibility`, Nodes 2.0 looks at the options again only when the list changes.
  if (!node.widgets[0].visibility) node.widgets.push(node.widgets.pop());
  fitHeight(node);
}

app.registerExtension({
  name: "weightlift.widgets",
  setup() {
    keepUpToDate(() => {
      for (const [node] of ourNodes()) fold(node);
    });
  },
  nodeCreated(node) {
    if (!isOurs(node)) return;
    // Otherwise a folded widget leaves a gap.
    node.getLayoutWidgets = () => node.widgets?.filter((w) => node.isWidgetVisible(w) || isLinked(node, w.name)) ?? [];
    node.weightliftFold = () => fold(node);
    after(node, "onConfigure", node.weightliftFold);
    after(node, "onSerialize", (saved) => {
      fold(node);
      saved.size = [node.size[0], ownHeight(node)];
    });
    for (const widget of node.widgets ?? []) {
      // The editor would round a size to its arrows' step.
      if (widget.name.endsWith("_gb")) Object.assign(widget.options, { precision: 3, round: 0.001 });
    }
    const prefix = widgetOf(node, "filename_prefix");
    if (prefix) prefix.serializeValue = () => applyTextReplacements(app, prefix.value);
    fold(node);
    fitHeight(node, true);
  },
});
