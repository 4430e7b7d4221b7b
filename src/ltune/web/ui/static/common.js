// What all scripts share: asking the server, and showing its errors beside their fields.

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

const faults = new WeakMap();

/** Each origin, such as an upload or a preview, replaces only its own errors. */
export function report(form, origin, own) {
  faults.set(form, { ...faults.get(form), [origin]: own });
  const errors = Object.assign({}, ...Object.values(faults.get(form)));
  const places = new Map(all("[data-error]", form).map((place) => [place.dataset.error, place]));
  const homeless = Object.keys(errors).filter((name) => !places.has(name) || !name);
  for (const [name, place] of places) {
    const text = name ? (errors[name] ?? "") : homeless.map((key) => errors[key]).join("\n");
    if (place.textContent !== text) place.textContent = text;
    place.hidden = !text;
    if (name) form.elements[name]?.setAttribute?.("aria-invalid", Boolean(text));
    if (text) reveal(place);
  }
}

export function reveal(node) {
  for (; node; node = node.parentElement) {
    node.hidden = false;
    if (node.matches("details")) node.open = true;
  }
}

export const firstError = (form) => one("[data-error]:not([hidden])", form);

export function focusError(form) {
  const place = firstError(form);
  reveal(place);
  form.elements[place?.dataset.error]?.focus?.();
  place?.scrollIntoView({ block: "center" });
}

export const isSet = (control) => Boolean(control.type === "checkbox" ? control.checked : control.value.trim());

/** Fills a list with names from a file. The choice stays, and a name that a field would trim goes in quotes. */
export function offer(select, names) {
  const chosen = select.value, quoted = (name) => (/^["\s]|\s$|[\r\n]/.test(name) ? JSON.stringify(name) : name);
  const options = names.map((name) => new Option(name, quoted(name)));
  if (chosen && !options.some((option) => option.value === chosen)) options.push(new Option(chosen, chosen));
  select.replaceChildren(new Option("–", ""), ...options);
  select.value = chosen;
}
