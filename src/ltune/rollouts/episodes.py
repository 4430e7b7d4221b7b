"""Rollouts: a prompt answered in one turn, or in several with tool calls between them.

The model is trained on the very ids that it sampled. Only the tools' results are tokenized, and they are not trained.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message
from ltune.data.tokens.encode import Encoder
from ltune.engine.coroutines import Completion, Request
from ltune.engine.replies import Replies, sample_calls
from ltune.engine.sampling import Sampling
from ltune.engine.tool_calls import Call
from ltune.errors import UserError, require
from ltune.rollouts.prompts import Prompt
from ltune.rollouts.sampler import Sampler
from ltune.rollouts.tools import ENVIRONMENT, TOOLS, Result, Toolbox
from ltune.types import Sequence

Ending = Literal["stop", "length", "turns"]
_MARK = "ltunecall"


class Limits(NamedTuple):
    tokens: int
    """After the prompt, with the tools' results."""
    turns: int
    seconds: float | None
    """For one call."""


@dataclass(eq=False)
class Episode:
    """A rollout under way."""

    prompt: Prompt
    seed: int
    number: int
    """Which of the prompt's samples it is."""
    environment: Any = None
    ids: list[int] = field(default_factory=list)
    """After the prompt."""
    is_sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Of the sampled tokens, under the distribution that they were drawn from."""
    messages: list[Message] = field(default_factory=list)
    answer: str = ""
    """The last turn as it is scored, without its reasoning."""
    calls: list[Call] = field(default_factory=list)
    """Of the last turn."""
    results: list[Result] = field(default_factory=list)
    ended: Ending | None = None

    @property
    def sequence(self) -> Sequence:
        prompt = self.prompt
        ids, trained = prompt.ids + self.ids, [False] * len(prompt.ids) + self.is_sampled
        extras = {"sampled": np.array(self.log_probs, np.float32)}
        return Sequence.of(ids, trained, source=prompt.source, line=prompt.line, imitated=False, extras=extras)

    def add_turn(self, completion: Completion, replies: Replies) -> None:
        before, chat = self.prompt.ids + self.ids, self.prompt.chat
        text = replies.encoder.tokenizer.decode(completion.ids)
        reply = replies.reply(before, text, chat)
        self.messages.append(replies.message(before, text, chat.tools))
        self.answer, self.calls = reply.text, reply.calls
        self.ids += [token.id for token in completion.tokens]
        self.is_sampled += [True] * len(completion.tokens)
        self.log_probs += [token.sampled_log_prob for token in completion.tokens]


def result_tokens(encoder: Encoder, chat: Conversation, names: list[str], texts: list[str]) -> list[int]:
    """What the template writes between a turn's stop token and the next answer, for these results of its calls.

    It is read off a short chat, so it does not matter how the template would write the turns so far.
    """
    assert encoder.template
    calls = [
        call | {"id": f"call{number:05d}", "function": call["function"] | {"name": name}}
        for number, (call, name) in enumerate(zip(sample_calls([{"key": _MARK}] * len(names)), names, strict=True), 1)
    ]
    results = [
        {"role": "tool", "name": name, "tool_call_id": call["id"], "content": encoder.without_controls(text)}
        for name, call, text in zip(names, calls, texts, strict=True)
    ]
    asking: list[Message] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": calls},
    ]
    text, ids = encoder.prompt(chat._replace(messages=asking + results))
    stop = encoder.template.stop_ids[1]
    earlier = text.partition(_MARK)[0].count(encoder.tokenizer.library.convert_ids_to_tokens(stop))
    stops = [place for place, token in enumerate(ids) if token == stop]
    if len(stops) <= earlier:
        raise BadRow("the template ends no tool call with a stop token")
    return ids[stops[earlier] + 1 :]


def check_template(replies: Replies, toolbox: Toolbox) -> None:
    """It must show the definitions, the calls and the results, and calls must be readable in what it writes."""
    if not toolbox.definitions:
        return
    advice, encoder = "Set tokenizer.chat_template to chatml, or use a model that is made for tools.", replies.encoder
    require(encoder.template and replies.reads_calls, f"{TOOLS}: this chat template has no tool calls. {advice}", TOOLS)
    chat, name = Conversation([], toolbox.definitions), toolbox.definitions[0]["function"]["name"]
    try:
        shown = encoder.prompt(chat._replace(messages=[{"role": "user", "content": "a"}]))[0]
        shown += encoder.tokenizer.decode(result_tokens(encoder, chat, ["a"], ["ltuneresult"]))
    except BadRow as fault:
        raise UserError(f"{TOOLS}: {fault}. {advice}", TOOLS) from None
    require(
        name in shown and "ltuneresult" in shown, f"{TOOLS}: this chat template does not show them. {advice}", TOOLS
    )


def _begun(prompt: Prompt, environment: Any, seed: int, toolbox: Toolbox, encoder: Encoder) -> Prompt:
    """With what the environment adds to its last message."""
    *history, last = prompt.chat.messages
    if environment is None:
        return prompt
    if not (added := toolbox.reset(environment, prompt.row, prompt.place, seed)):
        require(
            history or last["content"] or "images" in last,
            f"{ENVIRONMENT}: {prompt.place} has no prompt, and reset returns none. Return it there, or name its "
            "column, as in\n  data.columns: {prompt: task}",
            ENVIRONMENT,
        )
        return prompt
    content = last["content"] + encoder.without_controls(added)
    chat = prompt.chat._replace(messages=[*history, last | {"content": content}])
    ids, limit = encoder.prompt(chat)[1], encoder.config.data.cutoff_len
    require(
        len(ids) <= limit,
        f"{ENVIRONMENT}: with what reset adds, {prompt.place} has {len(ids):,} tokens. Raise data.cutoff_len.",
        "data.cutoff_len",
    )
    return prompt._replace(chat=chat, ids=ids)


def _call_tools(episodes: list[Episode], sampler: Sampler, toolbox: Toolbox, limits: Limits) -> None:
    calls = [(call, episode.environment) for episode in episodes for call in episode.calls]
    results = iter(toolbox.run(calls, limits.seconds))
    for episode in episodes:
        names, own = [call.name for call in episode.calls], [next(results) for _ in episode.calls]
        episode.results += own
        # A name that the model has made up may be anything, also a control token.
        shown = [sampler.replies.encoder.without_controls(name) for name in names]
        ids = result_tokens(sampler.replies.encoder, episode.prompt.chat, shown, [result.text for result in own])
        if len(episode.ids) + len(ids) >= min(limits.tokens, sampler.network.max_positions - len(episode.prompt.ids)):
            episode.ended = "length"
            continue
        episode.messages += [{"role": "tool", "name": n, "content": r.text} for n, r in zip(names, own, strict=True)]
        episode.ids += ids
        episode.is_sampled += [False] * len(ids)


def play(
    sampler: Sampler,
    prompts: list[tuple[Prompt, int]],
    numbers: range,
    temperature: float,
    toolbox: Toolbox,
    limits: Limits,
) -> list[Episode]:
    """The samples with these numbers, of each prompt with its seed.

    All take their turns together, so no rollout depends on how long another's tool takes.
    """
    environments, encoder = iter(toolbox.environments(len(prompts) * len(numbers))), sampler.replies.encoder
    episodes = [
        Episode(_begun(prompt, environment, seed, toolbox, encoder), seed, number, environment)
        for prompt, seed in prompts
        for number, environment in zip(numbers, environments, strict=False)
    ]
    for turn in range(1, limits.turns + 1):
        if not (going := [episode for episode in episodes if not episode.ended]):
            break
        requests = [
            Request(e.prompt.ids + e.ids, Sampling(limits.tokens - len(e.ids), temperature, seed=e.seed), e.number)
            for e in going
        ]
        for episode, completion in zip(going, sampler.generate(requests), strict=True):
            episode.add_turn(completion, sampler.replies)
            if not (completion.stopped and episode.calls and toolbox):
                episode.ended = completion.finish_reason
            elif turn == limits.turns:
                episode.ended = "turns"
        _call_tools([episode for episode in going if not episode.ended], sampler, toolbox, limits)
    return episodes
