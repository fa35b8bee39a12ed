// What the frontend leaves undone for our nodes' widgets.
import { app } from "../../scripts/app.js";

// The classic canvas ignores the schema's `advanced`. Fold such a widget until it is changed, or until the user
// picks Show Advanced in the node's menu.
function foldWhileDefault(widget) {
  const initial = widget.value;
  Object.defineProperty(widget, "advanced", {
    configurable: true,
    get: () => Boolean(widget.options?.advanced) && widget.value === initial,
    set() {},
  });
}

// All LoRA rows are rebuilt when their count changes. Give them their values back.
function keepValue(widget, remembered) {
  if (remembered.has(widget.name)) widget.value = remembered.get(widget.name);
  const removed = widget.onRemove;
  widget.onRemove = function () {
    remembered.set(widget.name, widget.value);
    return removed?.apply(this, arguments);
  };
}

// Refresh passes over the rows' lists of files, and rows that are added later are made from the old list.
function offerFiles(widget, files) {
  if (files && widget.name.startsWith("loras.lora_")) widget.options.values = files;
}

app.registerExtension({
  name: "weightlift.widgets",
  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Weightlift")) return;
    const remembered = new Map();
    let files;

    function adopt(widget) {
      foldWhileDefault(widget);
      if (widget.name.startsWith("loras.")) keepValue(widget, remembered);
      offerFiles(widget, files);
      return widget;
    }

    node.refreshComboInNode = (definitions) => {
      const counts = definitions[node.type]?.input.required.loras?.[1].options;
      files = counts?.[0].inputs.required.lora_1[1].options;
      node.widgets?.forEach((widget) => offerFiles(widget, files));
    };

    // Otherwise a folded widget leaves a gap.
    node.getLayoutWidgets = () => node.widgets?.filter((widget) => node.isWidgetVisible(widget)) ?? [];
    node.widgets?.forEach(adopt);
    const addWidget = node.addWidget;
    node.addWidget = function () {
      return adopt(addWidget.apply(this, arguments));
    };
    // The frontend sorts the counts, so a new stack would start with no row. A saved count is set after this.
    const count = node.widgets?.find((widget) => widget.name === "loras");
    if (count) count.value = "1";
    node.setSize([node.size[0], node.computeSize()[1]]);
  },
});
