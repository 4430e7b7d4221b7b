// Ranking a few passages for a query. The ranking is HTML that the server has rendered, with the user's text escaped.

import { element, focusError, one, post, report } from "./common.js";
import "./page.js";

const store = (form) => `search-${form.dataset.run}`;

async function search(form) {
  const place = one("#ranking");
  form.ariaBusy = "true";
  report(form, "search", {});
  one("#unranked").hidden = true;
  place.replaceChildren(element("p", "waiting", "Embedding. The first search waits for the model to load."));
  try {
    place.innerHTML = (await (await post(form.action, form)).json()).html;
    place.scrollIntoView({ block: "nearest" });
  } catch (error) {
    place.replaceChildren();
    one("#unranked").hidden = false;
    report(form, "search", error.errors);
    focusError(form);
  }
  form.ariaBusy = null;
}

// The form appears on a page that is already open once the run has weights, so the document listens.
document.addEventListener("submit", (event) => {
  if (event.target.id !== "search") return;
  event.preventDefault();
  if (!event.target.ariaBusy) search(event.target);
});
document.addEventListener("input", ({ target: { form } }) => {
  if (form?.id !== "search") return;
  report(form, "search", {});
  sessionStorage.setItem(store(form), JSON.stringify([...new FormData(form)]));
});

const form = one("#search");
for (const [name, value] of (form && JSON.parse(sessionStorage.getItem(store(form)))) ?? []) form.elements[name].value = value;
