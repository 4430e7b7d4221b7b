// Base and tuned, side by side. Each has its own history, and their answers are only ever set as text.

import { element, one, Refusal, report, request } from "./common.js";
import "./page.js";

const MODELS = ["base", "tuned"];
const store = () => `chat-${one("#chat").dataset.run}`;
let turns = [], attached = [], pending = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      yield JSON.parse(line.slice(5));
    }
  }
  throw new Refusal({ "": "The model was unloaded before it had finished. Send the message again." });
}

function draw(place, { thought, said, note, isWaiting }) {
  place.replaceChildren(element("span", "muted", thought), element("span", "", said), element("small", isWaiting ? "waiting" : "", note));
}

const image = (src) => Object.assign(element("img"), { src, alt: "Your image" });

function attach(addresses) {
  attached = addresses;
  one("#attached").replaceChildren(...attached.map(image));
  one("#attached").hidden = !attached.length;
  one("#say").elements.message.required = !attached.length; // an image may be all that is asked
}

function content({ asked, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, ...(asked ? [{ type: "text", text: asked }] : [])] : asked;
}

/** Returns the places of its answers. */
function show(turn) {
  const sides = element("div", "sides"), places = MODELS.map((model) => sides.appendChild(element("p", `said ${model}`)));
  const asked = element("div", "asked", turn.asked), pictures = element("p", "pictures");
  pictures.append(...turn.images.map(image));
  asked.prepend(pictures);
  one("#turns").appendChild(element("div", "turn")).append(asked, sides);
  one("#silent").hidden = true;
  MODELS.forEach((model, n) => draw(places[n], turn[model]));
  return places;
}

/** The page follows a growing answer, unless the reader has scrolled up. */
function following(change) {
  const wasInView = one("#say").getBoundingClientRect().top < innerHeight;
  change();
  if (wasInView) one("#say").scrollIntoView({ block: "nearest" });
}

async function answer(form, model, place, signal) {
  const own = turns.at(-1)[model], { temperature, max_tokens } = form.elements;
  const history = turns.flatMap((turn) => [{ role: "user", content: content(turn) }, { role: "assistant", content: turn[model].said }]);
  const body = JSON.stringify({ model, messages: history.slice(0, -1), temperature: temperature.valueAsNumber, max_tokens: max_tokens.valueAsNumber });
  try {
    const response = await request(form.action, { method: "POST", headers: { "content-type": "application/json" }, body, signal });
    for await (const event of events(response)) {
      if (event.error) throw new Refusal({ "": event.error.message });
      for (const { delta, finish_reason } of event.choices) {
        own.thought += delta.reasoning_content ?? "";
        own.said += [delta.content ?? "", ...(delta.tool_calls ?? []).map((call) => JSON.stringify(call.function))].join("");
        own.note = finish_reason === "length" ? "Cut at the token limit." : "";
      }
      following(() => draw(place, own));
    }
  } catch (error) {
    if (error.name !== "AbortError") throw error;
    own.note = "Stopped.";
  }
  own.isWaiting = false;
  draw(place, own);
}

/** For this browser tab. An answer that is under way ends when the page is left. */
function keep() {
  const ended = (_, value) => (value?.isWaiting ? { ...value, isWaiting: false, note: "Stopped." } : value);
  if (!one("#chat")) return;
  try {
    sessionStorage.setItem(store(), JSON.stringify(turns, ended));
  } catch {
    sessionStorage.removeItem(store());
    report(one("#say"), "chat", { message: "This conversation is too large for the browser to keep. It ends when you leave the page." });
  }
}

async function send(form) {
  const box = form.elements.message, mine = (pending = new AbortController());
  const blank = () => ({ thought: "", said: "", note: "Waiting for the model.", isWaiting: true });
  const turn = { asked: box.value, images: attached, base: blank(), tuned: blank() }, places = show(turn);
  turns.push(turn);
  box.value = "";
  attach([]);
  report(form, "chat", {});
  one("#send").hidden = true;
  one("#halt").hidden = false;
  form.scrollIntoView({ block: "nearest" });
  try {
    await Promise.all(MODELS.map((model, n) => answer(form, model, places[n], mine.signal)));
  } catch (error) {
    mine.abort();
    turns = turns.filter((other) => other !== turn);
    places[0].closest(".turn").remove();
    box.value = turn.asked + box.value;
    attach([...turn.images, ...attached]);
    report(form, "chat", { message: error.message });
  }
  keep();
  pending = null;
  one("#send").hidden = false;
  one("#halt").hidden = true;
}

// The chat appears on a page that is already open once the run has weights, so the document listens.
document.addEventListener("submit", (event) => {
  if (event.target.id !== "say") return;
  event.preventDefault();
  if (!pending) send(event.target);
});
document.addEventListener("keydown", (event) => {
  if (event.target.name !== "message" || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
document.addEventListener("click", ({ target }) => {
  if (target.id === "attach") one("#picture").click();
  if (target.id === "halt" || target.id === "clear") pending?.abort();
  if (target.id !== "clear") return;
  turns = [];
  attach([]);
  keep();
  one("#turns").replaceChildren();
  one("#silent").hidden = false;
});
document.addEventListener("change", ({ target }) => {
  if (target.id !== "picture") return;
  for (const file of target.files) {
    const reader = Object.assign(new FileReader(), { onload: () => attach([...attached, reader.result]) });
    reader.readAsDataURL(file);
  }
  target.value = "";
});
addEventListener("beforeunload", keep);

if (one("#chat")) turns = JSON.parse(sessionStorage.getItem(store())) ?? [];
turns.forEach(show);
if (turns.length) one("#say").scrollIntoView({ block: "nearest" });
