// What every page does: post forms without leaving, show the commands that they would run, and keep itself up to date.

import { all, element, focusError, isSet, one, post, report, request } from "./common.js";
import { uploaded } from "./sources.js";

/** Make `old` like `fresh`, keeping focus, selection, scrolling and what is typed. */
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (["open", "aria-invalid", "aria-busy"].includes(name)) continue;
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
export async function refresh() {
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
  document.dispatchEvent(new Event("refreshed"));
}

function keepFresh() {
  const seconds = Number(one("main").dataset.live);
  if (seconds) setTimeout(() => (document.hidden ? keepFresh() : refresh().then(keepFresh)), 1000 * seconds);
}

/** The parts of a page that depend on what is typed or chosen. */
function follow() {
  if (one("#gguf_type")) {
    const types = one("#format").selectedOptions[0].dataset.types.split(" "), list = one("#gguf_type");
    for (const option of list.options) option.hidden = option.disabled = !types.includes(option.value);
    if (!types.includes(list.value)) list.selectedIndex = 0;
    list.disabled = !types[0];
    one("#allow_mismatch").disabled = one("#format").value !== "gguf";
  }
  for (const badge of all("[data-changed]")) {
    const count = all("[name]", badge.closest("details")).filter(isSet).length;
    Object.assign(badge, { hidden: !count, textContent: `${count} set` });
  }
  showCommand();
}

let asked;
/** The server says what the form would run. While it would refuse, no command is shown. */
async function showCommand() {
  const place = one("#would-run"), form = place?.closest("form");
  const mine = form && `${new URLSearchParams(new FormData(form))}`;
  if (mine === asked) return;
  asked = mine;
  const answer = form && (await post(`${form.action}&dry=true`, form).then((response) => response.json()).catch(() => null));
  if (!form || mine !== asked) return;
  place.hidden = !answer;
  place.firstChild.textContent = answer?.command ?? "";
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
document.addEventListener("input", ({ target }) => {
  if (target.form?.method === "post") report(target.form, "submit", {});
  follow();
});
document.addEventListener("click", async ({ target }) => {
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
    await uploaded();
    const { go } = await (await post(form.action, form)).json();
    if (form.hasAttribute("data-leave")) return location.assign(go);
    for (const origin of ["submit", "upload"]) report(form, origin, {});
    if (form.id === "evaluate") history.replaceState(null, "", go); // where its scores will be
    await refresh();
  } catch (error) {
    report(form, "submit", error.errors);
    focusError(form);
  }
  form.ariaBusy = null;
});
// Back may bring a page from memory, with what was chosen on it before it was left.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

for (const place of all("[data-load]")) {
  request(place.dataset.load)
    .then(async (response) => {
      place.innerHTML = (await response.json()).html;
      if (location.hash) document.getElementById(location.hash.slice(1))?.scrollIntoView();
    })
    .catch((error) => place.replaceChildren(element("p", "notice bad", error.message)));
}
document.body.hidden = false;
follow();
keepFresh();
