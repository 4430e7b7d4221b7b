// The form for a new run. Its previews are HTML that the server has rendered, with the user's text escaped.

import { all, element, firstError, focusError, isSet, offer, one, post, report } from "./common.js";
import { chooseKind, noteImages, showKind } from "./kinds.js";
import "./page.js";
import { drop, showAllLists, uploaded } from "./sources.js";

const form = one("#new");
const DRAFT = `draft${location.search}`, PATTERN = "\u0001", HUB_TOKEN = /\bhf_[A-Za-z0-9]{30,}/;
const typed = () => Object.fromEntries(new FormData(form));
const given = typed(), faults = { model: {}, rows: {}, preview: {} };
let files = "", hasPassed = false;

/** The other panels see only a part of the settings, so the preview has the last word. */
function showFaults() {
  report(form, "panels", hasPassed ? {} : Object.assign({}, ...Object.values(faults)));
  showKind();
}

/** A panel that asks the server again when its fields or the data files have changed. It returns its latest question. */
function panel(name, dependsOn, needs, waiting, show) {
  const place = one(`#${name}`);
  let asked, pending, answered;
  async function ask(signal) {
    let answer = null, errors = {};
    if (name === "preview") hasPassed = false;
    if (needs.every((field) => isSet(form.elements[field]))) {
      if (!one("table, progress", place)) place.replaceChildren(element("p", "waiting", waiting));
      place.ariaBusy = "true";
      try {
        answer = await (await post(`/new/${name}`, form, signal)).json();
      } catch (error) {
        errors = error.errors ?? { "": error.message };
      }
    }
    if (signal.aborted) return;
    if (name === "preview") hasPassed = Boolean(answer);
    place.ariaBusy = null;
    faults[name] = answer?.errors ?? errors;
    showFaults();
    show(place, answer, errors);
  }
  return (retry = false) => {
    const own = Object.entries(typed()).filter(([field]) => dependsOn.test(field));
    const key = JSON.stringify([own, dependsOn.test("data.train") && files]);
    if (key !== asked || (retry && !place.ariaBusy && Object.keys(faults[name]).length)) {
      asked = key;
      pending?.abort();
      answered = ask((pending = new AbortController()).signal);
    }
    return answered;
  };
}

function asPattern(select, value) {
  const input = Object.assign(element("input"), { id: select.id, name: select.name, value, placeholder: "{title}\\n{body}" });
  select.replaceWith(input);
  return input;
}

function offerColumns(columns) {
  for (const select of all("select[data-role]")) {
    offer(select, columns);
    select.add(new Option("Several, in a pattern…", PATTERN));
  }
}

function showPreview(place, answer, errors) {
  if (answer) {
    const wasOpen = one("details", place)?.open;
    place.innerHTML = answer.html;
    one("details", place).open = wasOpen;
    if (one(".pictures", place)) noteImages();
    one("#start").textContent = answer.action;
    one(".launch code").textContent = answer.command;
  } else if (Object.keys(errors).length) {
    const button = Object.assign(element("button", "", "Show me"), { type: "button", onclick: () => focusError(form) });
    const text = "data.columns" in errors ? "Choose the columns to train on." : "A setting needs your attention.";
    place.replaceChildren(element("div", "empty"));
    place.firstChild.append(element("p", "", text), button);
  } else {
    place.replaceChildren(element("p", "empty", "Choose data and a model to see every token that would be trained."));
  }
}

const rows = panel("rows", /^data\.(train|streaming)/, ["data.train"], "Reading the first rows.", (place, answer) => {
  place.innerHTML = answer?.html ?? "";
  offerColumns(answer?.columns ?? []);
});
const preview = panel("preview", /./, ["model.name_or_path", "data.train"], "Tokenizing the data.", showPreview);
const model = panel("model", /^(model\.|tokenizer\.|trainer\.accel)/, ["model.name_or_path"], "Estimating its memory.", (place, answer) => {
  place.innerHTML = answer?.html ?? "";
});

let pause;
/** `retry` also asks again where the answer was an error, whose cause may lie outside the form. */
async function update(retry = false) {
  clearTimeout(pause);
  pause = null;
  files = await post("/files/changed", form).then((response) => response.text()).catch(() => files);
  for (const ask of [rows, preview, model]) ask(retry);
}

function showWhatIsSet() {
  const now = typed(), isKept = (name) => now[name] === given[name];
  one("#other-rows").hidden = !(given["data.val"] && isKept("data.val") && !isKept("data.train"));
  showKind();
}

function changed(delay) {
  showWhatIsSet();
  sessionStorage.setItem(DRAFT, JSON.stringify(typed(), (_, value) => (HUB_TOKEN.test(value) ? undefined : value)));
  report(form, "action", {});
  clearTimeout(pause);
  pause = setTimeout(update, delay);
}

function restoreDraft() {
  for (const [name, value] of Object.entries(JSON.parse(sessionStorage.getItem(DRAFT)) ?? {})) {
    const control = form.elements[name];
    if (!control || given[name] === value) continue;
    if (control.options && ![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
    control.value = value;
    if (name !== "kind") one("#restored").hidden = false;
  }
}

/** Nothing that is set stays folded away. */
function bringOut() {
  for (const select of all("select[data-role]").filter(({ value }) => value.includes("{"))) asPattern(select, select.value);
  one("#also .grid").append(...all(".section [name]").filter(isSet).map((control) => control.closest(".field")));
  one("#also").hidden = !one("#also .field");
  for (const section of all(".section")) section.hidden = !one(".field", section);
  one("#sweep").open = all("#sweep input").some(isSet);
}

let acting;
/** The work begins only once that of an earlier button has ended, and the preview has passed what is typed. */
async function act(button, work) {
  if (button.ariaBusy) return;
  const earlier = acting, { promise, resolve } = Promise.withResolvers();
  acting = promise;
  button.ariaBusy = "true";
  report(form, "action", {});
  try {
    await earlier;
    await uploaded();
    await update(true);
    for (let answered; answered !== (answered = preview()); ) await answered;
    if (!firstError(form)) await work();
  } catch (error) {
    report(form, "action", error.errors);
  }
  if (firstError(form)) focusError(form);
  button.ariaBusy = null;
  resolve();
}

form.addEventListener("input", ({ target }) => {
  if (!target.name) return;
  if (target.value === PATTERN) asPattern(target, "").focus();
  if (target.name === "kind") chooseKind(target);
  if (target.name === "data.train") one("#mined").hidden = true;
  if (target.name === "data.val" && isSet(target)) form.elements["data.val_size"].value = "";
  // Half of a name would be looked up on the Hub at every key, so a name counts once it is left or picked.
  if (!target.matches("[list=models], [list=files], [list=runs]")) changed(500);
  else changed([...target.list.options].some((option) => option.value === target.value) ? 0 : 2000);
});
form.addEventListener("change", ({ target }) => target.name && changed(0));
form.addEventListener("submit", (event) => event.preventDefault());

one("#start").onclick = ({ target }) =>
  act(target, async () => {
    const { go } = await (await post("/new/start", form)).json();
    sessionStorage.removeItem(DRAFT);
    location.assign(go);
  });
for (const button of all("[data-download]")) {
  button.onclick = () =>
    act(button, async () => {
      const response = await post(button.dataset.download, form);
      const download = response.headers.get("content-disposition").split("''")[1];
      Object.assign(element("a"), { download, href: URL.createObjectURL(await response.blob()) }).click();
    });
}
one("#mine").onclick = ({ target }) =>
  act(target, async () => {
    const source = form.elements["data.train"], before = source.value;
    const { train, note } = await (await post("/new/mine", form)).json();
    if (source.value === before) {
      source.value = train;
      source.dispatchEvent(new Event("input", { bubbles: true }));
      if (given["data.train"] === before) given["data.train"] = train; // the same queries, so their validation data still fits
      changed(0);
    }
    Object.assign(one("#mined"), { textContent: note, hidden: false });
  });
one("#hold-out").onclick = () => {
  form.elements["data.val_size"].value = "0.05";
  form.elements["data.val"].value = "";
  form.elements["data.val"].dispatchEvent(new Event("input", { bubbles: true }));
  changed(0);
};

for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    one("#drop").classList.toggle("target", kind === "dragover");
    if (kind === "drop") drop(event.target.closest?.("[data-source]") ?? one("[data-source]"), event.dataTransfer);
  });
}
one("#find").oninput = ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (field) => words.every((word) => field.textContent.toLowerCase().includes(word));
  for (const section of all(".section")) {
    for (const field of all(".field", section)) field.hidden = !matches(field) && !firstError(field);
    Object.assign(section, { hidden: !one(".field:not([hidden])", section), open: words.length > 0 || Boolean(firstError(section)) });
  }
  const above = words.length ? all(".field:has([name]):not([hidden], .section *)").filter(matches) : [];
  const names = above.map((field) => one("[name]", field).name).join(", ");
  Object.assign(one("#above"), { hidden: !names, textContent: `Further up: ${names}` });
};
one("#origin").onsubmit = (event) => {
  event.preventDefault();
  location.assign(one("#from").value);
};
one("#discard").onclick = () => {
  sessionStorage.removeItem(DRAFT);
  location.reload();
};
addEventListener("focus", () => update(true));
setInterval(() => document.hidden || pause || update(), 2000); // a file may be mended in another program

restoreDraft();
bringOut();
offerColumns([]);
showAllLists();
showWhatIsSet();
one("#find").dispatchEvent(new Event("input", { bubbles: true })); // the sections count what is left in them
update();
