// What every page does: post forms without leaving, show errors beside their fields, and keep itself up to date.

export const one = (selector, root = document) => root.querySelector(selector);
export const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const UNREACHABLE = "The server cannot be reached. Runs go on without it. Start `ltune ui` again, and open its new address.";

/** The server's messages, by the names of their fields. The empty name is the whole form. */
export class Refusal extends Error {
  constructor(errors) {
    super(Object.values(errors).join("\n"));
    this.errors = errors;
  }
}

export async function request(address, options = {}) {
  const response = await fetch(address, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Refusal({ "": UNREACHABLE });
  });
  if (response.ok) return response;
  const isJson = response.headers.get("content-type")?.includes("json");
  throw new Refusal(isJson ? (await response.json()).errors : { "": await response.text() });
}

export const post = (address, form, signal) =>
  request(address, { method: "POST", body: new URLSearchParams(new FormData(form)), signal });

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function showErrors(form, errors) {
  const places = new Map(all("[data-error]", form).map((place) => [place.dataset.error, place]));
  const homeless = Object.keys(errors).filter((name) => !places.has(name) || !name);
  for (const [name, place] of places) {
    const text = name ? (errors[name] ?? "") : homeless.map((key) => errors[key]).join("\n");
    if (place.textContent !== text) place.textContent = text;
    place.hidden = !text;
    if (name) form.elements[name]?.setAttribute?.("aria-invalid", Boolean(text));
    if (text) place.closest("details")?.setAttribute("open", "");
  }
}

export function focusError(form) {
  const place = one("[data-error]:not([hidden])", form);
  form.elements[place?.dataset.error]?.focus();
  place?.scrollIntoView({ block: "center" });
}

/** Adds a file to the folder, and puts its name in the field that the upload button belongs to. */
export function upload(file) {
  if (!file) return;
  const { limit, into } = one("#upload").dataset, field = document.getElementById(into);
  const bar = one("#uploading"), sending = new XMLHttpRequest();
  const refuse = (text) => showErrors(field.form, { [into]: text });
  if (file.size > limit) return refuse(`${file.name} is over ${limit / 2 ** 20} MiB. Copy it into the folder, and name it here.`);
  Object.assign(bar, { hidden: false, value: 0 });
  sending.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / (total || 1));
  sending.onloadend = () => {
    bar.hidden = true;
    if (sending.status !== 200) return refuse(sending.response?.errors[""] ?? "The upload failed. Try again.");
    showErrors(field.form, {});
    field.value = sending.response.name;
    field.list?.append(new Option("", field.value));
    for (const kind of ["input", "change"]) field.dispatchEvent(new Event(kind, { bubbles: true }));
  };
  sending.open("PUT", `/new/upload?${new URLSearchParams({ name: file.name })}`);
  sending.responseType = "json";
  sending.send(file);
}

/** Make `old` like `fresh`, keeping focus, selection, scrolling and what is typed. */
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || name === "aria-invalid") continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const spare = Map.groupBy(old.childNodes, (node) => node.id || node.nodeName);
  const children = [...fresh.childNodes].map((node) => {
    const match = spare.get(node.id || node.nodeName)?.shift();
    if (match) morph(match, node);
    return match ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  children.forEach((node, index) => old.childNodes[index] === node || old.insertBefore(node, old.childNodes[index] ?? null));
}

let latest = 0;
async function refresh() {
  const main = one("main"), offline = one("#offline"), mine = ++latest;
  try {
    const text = await (await request(location.href)).text();
    if (mine === latest) morph(main, one("main", new DOMParser().parseFromString(text, "text/html")));
    offline.hidden = true;
  } catch (error) {
    offline.textContent = error.message;
    offline.hidden = false;
  }
  follow();
}

function keepFresh() {
  const seconds = Number(one("main").dataset.live);
  if (seconds) setTimeout(() => (document.hidden ? keepFresh() : refresh().then(keepFresh)), 1000 * seconds);
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

/** The parts of a page that depend on what is typed or ticked. */
function follow() {
  if (one("#format")) {
    one("#gguf_type").disabled = !one("#format").value.startsWith("gguf");
    one("#allow_mismatch").disabled = one("#format").value !== "gguf";
  }
  for (const code of all("[data-command]")) {
    const form = code.closest("form"), { encoding, ...given } = Object.fromEntries(new FormData(form));
    if (encoding && given.data.trim()) given.data = `{"path": ${JSON.stringify(given.data.trim())}, "encoding": "${encoding}"}`;
    const flag = ([name, value]) => (form.elements[name].type === "checkbox" ? `--${name}` : `--${name} ${quoted(value.trim())}`);
    const text = [code.dataset.command, ...Object.entries(given).filter(([, value]) => value.trim()).map(flag)].join(" ");
    if (code.textContent !== text) code.textContent = text;
  }
  if (one("#listing")) {
    const rows = all("tbody tr"), words = one("#filter").value.trim().toLowerCase();
    for (const row of rows) row.hidden = !(row.cells[1].textContent + row.cells[2].textContent).toLowerCase().includes(words);
    one("#unmatched").hidden = rows.some((row) => !row.hidden);
    one("#compare").disabled = all("tbody :checked").length < 2;
  }
}

// The first click of a double click may put another button under the pointer: Cancel after Resume, or Stop after Send.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
// An encoding is one file's. Under the last file's, the next one would be misread without an error.
document.addEventListener(
  "input",
  ({ target }) => {
    if (target.id === one("#upload")?.dataset.into) one("#encoding").value = "";
  },
  { capture: true },
);
document.addEventListener("input", follow);
document.addEventListener("change", ({ target }) => {
  if (target.id !== "upload") return;
  upload(target.files[0]);
  target.value = "";
});
document.addEventListener("click", async ({ target }) => {
  if (target.id === "choose") one("#upload").click();
  if (!target.matches("[data-copy]")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    await post(form.action, form);
    showErrors(form, {});
    await refresh();
  } catch (error) {
    showErrors(form, error.errors);
    focusError(form);
  }
  form.ariaBusy = null;
});

for (const place of all("[data-load]")) {
  request(place.dataset.load).then(
    async (response) => (place.innerHTML = (await response.json()).html),
    (error) => place.replaceChildren(element("p", "notice bad", error.message)),
  );
}
follow();
keepFresh();
