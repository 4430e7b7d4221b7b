// In the form for a new run: what the user has. It picks the objective, and which columns and arguments show.

import { all, isSet, one } from "./common.js";

const form = one("#new"), kinds = all("[name=kind]");
const controls = () => all("[name^='data.columns.'], [name^='objective.']");
const words = (text) => text.trim().split(" ");
const extras = [...new Set(kinds.flatMap((kind) => words(kind.dataset.extras)))].map((id) => document.getElementById(id));

function objective() {
  const { value, placeholder } = form.elements.objective;
  return /\b(?:name|class_path)['"]?:\s*['"]?([\w.]+)/.exec(value)?.[1] ?? (value.trim() || placeholder);
}

/** Rows with images need no column to be named, so only their preview tells. */
export function noteImages() {
  const kind = kinds.find(({ dataset }) => dataset.model && words(dataset.objectives).includes(objective()));
  if (kind) kind.checked = true;
  showKind();
}

/** The choice follows the objective and the columns. A field that is set or at fault shows under any. */
export function showKind() {
  const fitting = kinds.filter((kind) => words(kind.dataset.objectives).includes(objective()));
  const has = (kind, control) => words(kind.dataset.fields).includes(control.name);
  const whole = fitting.filter((kind) => controls().filter(isSet).every((control) => has(kind, control)));
  const chosen = [whole, fitting].map((list) => list.find((kind) => kind.checked) ?? list[0]).find(Boolean);
  for (const kind of kinds) kind.checked = kind === chosen;
  one("#meaning").textContent = chosen?.dataset.help ?? "";
  for (const control of [...controls(), ...extras]) {
    const belongs = chosen ? has(chosen, control) || words(chosen.dataset.extras).includes(control.id) : control.name.startsWith("data.");
    const isNeeded = isSet(control) || control.ariaInvalid === "true" || control === document.activeElement;
    control.closest(".field").hidden = !belongs && !isNeeded;
  }
}

export function chooseKind(kind) {
  const field = form.elements.objective, objectives = words(kind.dataset.objectives), isOther = !objectives.includes(objective());
  if (isOther) field.value = objectives[0] === field.placeholder ? "" : objectives[0];
  const model = form.elements["model.name_or_path"];
  if (kind.dataset.model && model.value === one(".kinds").dataset.model) model.value = kind.dataset.model;
  for (const control of controls()) {
    const isArgument = control.name.startsWith("objective."); // the same name means something else to another objective
    if (!words(kind.dataset.fields).includes(control.name) || (isArgument && isOther)) control.value = "";
  }
}
