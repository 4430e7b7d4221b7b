// The form for a new run. Its previews are HTML that the server has rendered, with the user's text escaped.

import { all, element, focusError, one, post, Refusal, showErrors, upload } from "./page.js";

const form = one("#new");
const DRAFT = `draft${location.search}`, PATTERN = "\u0001", HUB_TOKEN = /\bhf_[A-Za-z0-9]{30,}/;
const typed = () => Object.fromEntries(new FormData(form));
const faults = { model: {}, rows: {}, preview: {}, action: {} };

function report(origin, errors) {
  faults[origin] = errors;
  showErrors(form, Object.assign({}, ...Object.values(faults)));
}

/** A panel that asks the server again whenever the fields that it depends on have changed. */
function panel(name, dependsOn, needs, waiting, show) {
  const place = one(`#${name}`);
  let asked, pending;
  return async () => {
    const values = typed(), key = JSON.stringify(Object.entries(values).filter(([field]) => dependsOn.test(field)));
    if (key === asked) return;
    asked = key;
    pending?.abort();
    const { signal } = (pending = new AbortController());
    if (needs.some((field) => !values[field].trim())) {
      place.ariaBusy = null;
      report(name, {});
      return show(place, null, {});
    }
    if (!one("table, progress", place)) place.replaceChildren(element("p", "waiting", waiting));
    place.ariaBusy = "true";
    let answer = null, errors = {};
    try {
      answer = await (await post(`/new/${name}`, form, signal)).json();
    } catch (error) {
      errors = error.errors;
    }
    if (signal.aborted) return;
    if (errors[""]) asked = null; // it may pass next time
    place.ariaBusy = null;
    report(name, answer?.errors ?? errors);
    show(place, answer, errors);
  };
}

function offerColumns(columns) {
  for (const select of all("select[data-role]")) {
    const chosen = select.value, names = new Set([...columns, chosen].filter(Boolean));
    const options = [...names].map((name) => new Option(name, name));
    select.replaceChildren(new Option("–", ""), ...options, new Option("Several, in a pattern…", PATTERN));
    select.value = chosen;
  }
}

function showPreview(place, answer, errors) {
  if (answer) {
    const wasOpen = one("details", place)?.open;
    place.innerHTML = answer.html;
    one("details", place).open = wasOpen;
  } else if (Object.keys(errors).length) {
    const button = Object.assign(element("button", "", "Show me"), { type: "button", onclick: () => focusError(form) });
    const text = "data.columns" in errors ? "Choose the columns to train on." : "A setting needs your attention.";
    place.replaceChildren(element("div", "empty"));
    place.firstChild.append(element("p", "", text), button);
  } else {
    place.replaceChildren(element("p", "empty", "Choose a model and data to see every token that would be trained."));
  }
}

const panels = [
  panel("rows", /^(data\.train|data\.streaming|encoding)$/, ["data.train"], "Reading the first rows.", (place, answer) => {
    place.innerHTML = answer?.html ?? "";
    offerColumns(answer?.columns ?? []);
  }),
  panel("preview", /./, ["model.name_or_path", "data.train"], "Tokenizing the data.", showPreview),
  panel("model", /^(model\.|tokenizer\.|trainer\.accel)/, ["model.name_or_path"], "Estimating its memory.", (place, answer) => {
    place.innerHTML = answer?.html ?? "";
  }),
];

function countChanges() {
  for (const section of all(".section")) {
    const count = all("[name]", section).filter((control) => control.value.trim()).length;
    Object.assign(one("[data-changed]", section), { hidden: !count, textContent: `${count} set` });
  }
}

let pause;
function changed(delay) {
  sessionStorage.setItem(DRAFT, JSON.stringify(typed(), (_, value) => (HUB_TOKEN.test(value) ? undefined : value)));
  report("action", {});
  countChanges();
  clearTimeout(pause);
  pause = setTimeout(() => panels.forEach((update) => update()), delay);
}

function restoreDraft() {
  const before = typed();
  for (const [name, value] of Object.entries(JSON.parse(sessionStorage.getItem(DRAFT)) ?? {})) {
    const control = form.elements[name];
    if (!control || before[name] === value) continue;
    if (control.matches("[data-role]")) control.add(new Option(value, value));
    control.value = value;
    one("#restored").hidden = false;
  }
}

async function act(button, work) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  try {
    await work();
  } catch (error) {
    report("action", error.errors);
    focusError(form);
  }
  button.ariaBusy = null;
}

form.addEventListener("input", ({ target }) => {
  if (target.value === PATTERN) {
    const input = Object.assign(element("input"), { id: target.id, name: target.name, placeholder: "{title}\\n{body}" });
    target.replaceWith(input);
    input.focus();
  }
  // Half of a name would be looked up on the Hub at every key, so a name counts once it is left or picked.
  if (target.name && !target.matches("input[list=models], input[list=files]")) changed(500);
  else if (target.name) changed([...target.list.options].some((option) => option.value === target.value) ? 0 : 2000);
});
form.addEventListener("change", ({ target }) => target.name && changed(0));
form.addEventListener("submit", (event) => event.preventDefault());

one("#start").onclick = ({ target }) =>
  act(target, async () => {
    await Promise.race([Promise.all(panels.map((update) => update())), new Promise((go) => setTimeout(go, 300))]);
    if (!one("#preview").ariaBusy && Object.keys(faults.preview).some(Boolean)) throw new Refusal(faults.preview);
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

for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    one("#drop").classList.toggle("target", kind === "dragover");
    if (kind === "drop") upload(event.dataTransfer.files[0]);
  });
}
one("#find").oninput = ({ target }) => {
  const words = target.value.trim().toLowerCase();
  for (const section of all(".section")) {
    for (const field of all(".field", section)) field.hidden = !field.textContent.toLowerCase().includes(words);
    Object.assign(section, { hidden: !one(".field:not([hidden])", section), open: Boolean(words) });
  }
};
one("#origin").onsubmit = (event) => {
  event.preventDefault();
  location.assign(one("#from").value);
};
one("#discard").onclick = () => {
  sessionStorage.removeItem(DRAFT);
  location.reload();
};

restoreDraft();
offerColumns([]);
countChanges();
panels.forEach((update) => update());
