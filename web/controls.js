// The small controls of the LoRA table. A field's `show` brings it up to date, unless the user is typing in it.
import { app } from "../../scripts/app.js";
import { element } from "./common.js";

export const LINE = 26;
const CONTROL =
  "height:22px;min-width:0;box-sizing:border-box;padding:0 4px;font:inherit;color:inherit;border-radius:4px;" +
  "background:var(--comfy-input-bg);border:1px solid var(--border-color);";
const NUMBER = /^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)\s*$/;
const STEP = 0.05;

const named = (control, label) => Object.assign(control, { title: label, ariaLabel: label });

export function line(...children) {
  const made = element("div", `display:flex;align-items:center;gap:3px;height:${LINE}px;`);
  made.append(...children);
  return made;
}

export function labelled(text, control) {
  const made = element("span", `display:flex;align-items:center;gap:3px;white-space:nowrap;flex:${control.style.flex}`, text);
  made.append(control);
  return made;
}

export function button(text, label, onclick) {
  const made = element("button", `${CONTROL}cursor:pointer;flex:none;width:22px;`, text);
  return Object.assign(named(made, label), { type: "button", onclick });
}

export function choice(label, titles, set) {
  const made = named(element("select", `${CONTROL}flex:none;`), label);
  made.append(...Object.entries(titles).map(([value, title]) => new Option(title, value)));
  made.onchange = () => set(made.value);
  made.show = (value) => made.value === value || (made.value = value);
  return made;
}

// `set` gets the text at each key, and `done` is called when the user leaves or gives a command such as Save.
export function textField(label, placeholder, set, done) {
  const made = Object.assign(named(element("input", `${CONTROL}flex:1;`), label), { placeholder, spellcheck: false });
  let isTyping = false;
  made.addEventListener("input", () => ((isTyping = true), set(made.value)));
  made.finish = () => isTyping && ((isTyping = false), done());
  made.addEventListener("blur", () => made.finish());
  made.addEventListener("keydown", (event) => {
    if (event.key === "Enter" || ((event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "s")) {
      if (made.validity.valid) return made.finish();
      event.stopPropagation();
      event.preventDefault();
      made.reportValidity();
    }
  });
  made.show = (value) => {
    if (isTyping || made.value === String(value)) return;
    made.value = value;
    made.setCustomValidity("");
  };
  return made;
}

// A comma is a decimal point. While the text is no number, the value is what it was before the typing began.
export function numberField(label, [least, most], set, done, width) {
  let before;
  function typed(text) {
    const value = NUMBER.test(text) ? Number(text.replace(",", ".")) : NaN;
    const fits = least <= value && value <= most;
    made.setCustomValidity(fits ? "" : `Give a number from ${least} to ${most}.`);
    set(fits ? value : before);
  }
  function finished() {
    const detail = `${label} stays ${before}. ${made.validationMessage}`;
    if (made.validity.valid) before = Number(made.value.replace(",", "."));
    else app.extensionManager.toast.add({ severity: "warn", summary: "Weightlift", detail, life: 5000 });
    done();
  }
  const made = textField(label, "", typed, finished);
  made.style.cssText += `flex:none;width:${width}px;`;
  made.inputMode = "decimal";
  const show = made.show;
  made.show = (value) => {
    show(value);
    if (made.value === String(value) && !made.matches(":focus")) before = value;
  };
  made.addEventListener("keydown", (event) => {
    const by = { ArrowUp: STEP, ArrowDown: -STEP }[event.key];
    if (!by || !made.validity.valid) return;
    event.preventDefault();
    made.value = Math.min(Math.max(Number((Number(made.value.replace(",", ".")) + by).toFixed(4)), least), most);
    made.dispatchEvent(new Event("input"));
  });
  return made;
}
