// Base and tuned, side by side. Each has its own history, and their answers are only ever set as text.

import { element, one, Refusal, request, showErrors } from "./page.js";

let histories = { base: [], tuned: [] }, pending = null;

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

async function answer(form, model, message, place, signal) {
  const [thought, said, note] = [element("span", "muted"), element("span", ""), element("small", "waiting", "Waiting for the model.")];
  place.append(thought, said, note);
  const messages = [...histories[model], message], { temperature, max_tokens } = form.elements;
  const body = JSON.stringify({ model, messages, temperature: temperature.valueAsNumber, max_tokens: max_tokens.valueAsNumber });
  try {
    const response = await request(form.action, { method: "POST", headers: { "content-type": "application/json" }, body, signal });
    for await (const event of events(response)) {
      if (event.error) throw new Refusal({ "": event.error.message });
      for (const { delta, finish_reason } of event.choices) {
        thought.append(delta.reasoning_content ?? "");
        said.append(delta.content ?? "", ...(delta.tool_calls ?? []).map((call) => JSON.stringify(call.function)));
        note.textContent = finish_reason === "length" ? "Cut at the token limit." : "";
      }
    }
  } catch (error) {
    if (error.name !== "AbortError") throw error;
    note.textContent = "Stopped.";
  }
  note.className = "";
  return [...messages, { role: "assistant", content: said.textContent }];
}

async function send(form) {
  const box = form.elements.message, message = { role: "user", content: box.value };
  const turn = element("div", "turn"), sides = element("div", "sides"), mine = (pending = new AbortController());
  turn.append(element("p", "asked", message.content), sides);
  one("#turns").append(turn);
  box.value = "";
  showErrors(form, {});
  one("#silent").hidden = one("#send").hidden = true;
  one("#halt").hidden = false;
  form.scrollIntoView({ block: "nearest" });
  try {
    const ask = (model) => answer(form, model, message, sides.appendChild(element("p", `said ${model}`)), mine.signal);
    const [base, tuned] = await Promise.all(["base", "tuned"].map(ask));
    if (turn.isConnected) histories = { base, tuned };
  } catch (error) {
    mine.abort();
    turn.remove();
    box.value = message.content + box.value;
    showErrors(form, { message: error.message });
  }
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
  if (target.id === "halt" || target.id === "clear") pending?.abort();
  if (target.id !== "clear") return;
  histories = { base: [], tuned: [] };
  one("#turns").replaceChildren();
  one("#silent").hidden = false;
});
