"""What a rollout earns: one of `evaluate`'s scores, a judge's grade, or what a function of the user's returns."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from numbers import Real
from typing import Any

import numpy as np
from transformers import TrainerState

from ltune import plugins
from ltune.config.parts import REWARD_SCORES, Named, Part, is_path
from ltune.engine.replies import Replies, Reply
from ltune.engine.tool_calls import Call
from ltune.errors import UserError, require
from ltune.rollouts.calling import awaited, results_of
from ltune.rollouts.episodes import Episode
from ltune.rollouts.prompts import Prompt
from ltune.rollouts.sampler import Sampler
from ltune.rollouts.tools import ENVIRONMENT
from ltune.scores.calls import calls_agree
from ltune.scores.judge import GRADES, Case, Judge
from ltune.scores.numbers import final_number
from ltune.scores.tasks import JsonTask, NumberTask, Task, choose_task, json_value
from ltune.scores.text import rouge_l

KEY = "objective.rewards"
_FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments")
Values = list[float | None]
"""One for each episode. None says that the reward does not apply to it."""


@dataclass
class Scoring:
    """Episodes, with what a reward may need to score them, and what it may leave beside its values."""

    episodes: list[Episode]
    sampler: Sampler
    judges: Mapping[str, Judge]
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    columns: dict[str, list[Any]] = field(default_factory=dict)


def references_of(prompt: Prompt, replies: Replies) -> list[Reply]:
    """As `evaluate` reads them, without their reasoning."""
    if not (message := prompt.reference):
        return []
    calls = [Call(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    texts = message["content"], *prompt.chat.alternatives
    return [replies.reply([], text, None)._replace(calls=calls) for text in texts]


def _closest_reference(episode: Episode, replies: Replies) -> str:
    """Empty if the row has none."""
    answer, texts = episode.answer, [reference.text for reference in references_of(episode.prompt, replies)]
    if len(texts) < 2:
        return "".join(texts)
    task = choose_task(texts)
    return max(texts, key=lambda text: (*task.score(answer, text).values(), rouge_l(answer, [text])))


def _checked(value: Any, culprit: str, key: str = KEY) -> float | None:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    is_number = isinstance(value, Real | np.bool_) and math.isfinite(value)
    require(
        value is None or is_number, f"{key}: {culprit} returns {value!r:.60}. Return a finite number, or None.", key
    )
    return None if value is None else float(value)


class Reward:
    is_fraction = False

    def __init__(self, name: str, weight: float = 1.0) -> None:
        self.name, self.weight = name, weight

    def check(self, prompts: list[Prompt], replies: Replies) -> None:
        """Whatever can be known before the weights load."""

    def __call__(self, scoring: Scoring) -> Values:
        raise NotImplementedError


class BuiltInScore(Reward):
    is_fraction = True

    def _references(self, prompt: Prompt, replies: Replies) -> list[Reply]:
        references = references_of(prompt, replies)
        require(
            references or self.name in ("json_valid", "stopped"),
            f"{KEY}: {self.name} compares an answer with its reference, and {prompt.place} has none. "
            "Name its column, as in\n  data.columns: {prompt: question, response: answer}",
            KEY,
        )
        return references or [Reply("", "", [])]

    def check(self, prompts: list[Prompt], replies: Replies) -> None:
        """A few references of another kind are compared as text, as `evaluate` does."""
        texts = [reference.text for prompt in prompts for reference in self._references(prompt, replies)]
        for name, kind, read in (("final_number", "number", final_number), ("json_equal", "JSON", json_value)):
            require(
                name != self.name or any(read(text) is not None for text in texts),
                f"{KEY}: {name} finds no {kind} in the references, such as {texts[0]!r:.60} of {prompts[0].place}.",
                KEY,
            )

    def _score(self, episode: Episode, reference: Reply) -> float:
        answer, is_cut = episode.answer, episode.ended != "stop"
        match self.name:
            case "stopped":
                return not is_cut
            case "json_valid":
                return json_value(answer) is not None
            case "calls_right":
                return bool(answer) and calls_agree(episode.calls, reference.calls)
            case "rouge_l":
                return rouge_l(answer, [reference.text])
        task = {"final_number": NumberTask, "json_equal": JsonTask}.get(self.name, Task)()
        return task.score(answer, reference.text, is_cut)[self.name]

    def __call__(self, scoring: Scoring) -> Values:
        replies = scoring.sampler.replies
        return [
            max(float(self._score(episode, reference)) for reference in self._references(episode.prompt, replies))
            for episode in scoring.episodes
        ]


class Judged(Reward):
    """The judge's grade, from 0 for its worst to 1 for its best."""

    def __init__(self, name: str, weight: float, arguments: dict[str, Any]) -> None:
        super().__init__(name, weight)
        require(
            arguments.keys() == {"model", "rubric"} and isinstance(arguments["rubric"], str) and arguments["rubric"],
            f"{KEY}: a judge takes a model and a rubric, as in\n"
            '  {name: judge, model: "http://localhost:8000/v1", rubric: "The answer is polite and brief."}',
            KEY,
        )
        self.model, self.rubric = arguments["model"], arguments["rubric"]

    def __call__(self, scoring: Scoring) -> Values:
        def case(episode: Episode) -> Case:
            reference = _closest_reference(episode, scoring.sampler.replies)
            return Case(episode.prompt.text, episode.answer, reference or None)

        cases = list(map(case, scoring.episodes))
        distinct = list(dict.fromkeys(cases))  # equal answers then get equal grades, and no advantage by chance
        grades = dict(zip(distinct, scoring.judges[self.name].grade(distinct), strict=True))
        scoring.metrics[f"{self.name}_unread"] += [grades[case] is None for case in cases]
        worst, best = GRADES[0], GRADES[-1]
        return [None if (grade := grades[case]) is None else (grade - worst) / (best - worst) for case in cases]


def _takes_a_batch(function: Any) -> bool:
    """TRL's take theirs by name."""
    parameters = inspect.signature(function).parameters.values()
    return any(p.name in ("prompts", "completions", "completion_ids") or p.kind is p.VAR_KEYWORD for p in parameters)


class Function(Reward):
    """One of `(prediction, reference, row)`, or one of TRL's. With arguments, it may also be what makes one."""

    def __init__(self, name: str, weight: float, part: Part) -> None:
        super().__init__(name, weight)
        self._path, self._arguments = part.name, dict(part.arguments)
        # TRL's own read nothing but messages.
        self._gets_messages = self._arguments.pop("as_messages", part.name.startswith("trl.rewards."))
        require(isinstance(self._gets_messages, bool), f"{KEY}: as_messages of {part.name} must be true or false.", KEY)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        found, arguments = plugins.find(self._path, KEY), self._arguments
        require(callable(found), f"{KEY}: {self._path} is not a function.", KEY)
        needed = [p.name for p in inspect.signature(found).parameters.values() if p.default is p.empty]
        if isinstance(found, type) or (not _takes_a_batch(found) and set(needed) <= arguments.keys()):
            plugins.check_call(found, KEY, self._path, [], arguments)
            with plugins.blaming(KEY, self._path):
                found, arguments = found(**arguments), {}
            require(callable(found), f"{KEY}: {self._path} must take (prediction, reference, row).", KEY)
        if not _takes_a_batch(found):
            plugins.check_call(found, KEY, self._path, ["prediction", "reference", "row"], arguments)
        return partial(found, **arguments)

    @cached_property
    def _is_trls(self) -> bool:
        names = list(inspect.signature(self._function).parameters)
        return _takes_a_batch(self._function) and names[:2] != ["prediction", "reference"]

    @cached_property
    def _needed_columns(self) -> list[str]:
        parameters = inspect.signature(self._function).parameters.values()
        needed = (
            p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        )
        return [name for name in needed if name not in _FROM_TRL]

    def check(self, prompts: list[Prompt], replies: Replies) -> None:
        if not self._is_trls:
            require(not self._gets_messages, f"{KEY}: as_messages is for a function of TRL's. Remove it.", KEY)
            return
        columns = dict.fromkeys(name for prompt in prompts for name in prompt.row)
        for name in self._needed_columns:
            require(
                name in columns,
                f"{KEY}: {self._path} needs the column {name}, and the rows have {', '.join(columns)}.",
                KEY,
            )

    def __call__(self, scoring: Scoring) -> Values:
        if not self._is_trls:
            return self._of_each(scoring.episodes, scoring.sampler.replies)
        try:
            return self._of_batch(scoring)
        except UserError:  # A group at a time names the row, and suits a function that compares answers.
            for _, group in groupby(scoring.episodes, lambda episode: episode.prompt.place):
                self._of_batch(Scoring(list(group), scoring.sampler, scoring.judges))
            raise

    def _of_each(self, episodes: list[Episode], replies: Replies) -> Values:
        """An async function works on all at once."""
        culprits, calls = [f"{self._path}, on {episode.prompt.place}," for episode in episodes], []
        for episode, culprit in zip(episodes, culprits, strict=True):
            given = episode.answer, _closest_reference(episode, replies), deepcopy(episode.prompt.row)
            with plugins.blaming(KEY, culprit):
                calls.append(self._function(*given))
        values = []
        for result, culprit in zip(awaited(calls), culprits, strict=True):
            with plugins.blaming(KEY, culprit):
                values.append(_checked(results_of([result])[0], culprit))
        return values

    def _of_batch(self, scoring: Scoring) -> Values:
        episodes = scoring.episodes
        places = list(dict.fromkeys(episode.prompt.place for episode in episodes))
        culprit = f"{self._path}, on {places[0]}{f' and {len(places) - 1} more rows' * (len(places) > 1)},"
        absent = {name: [None] * len(episodes) for name in self._needed_columns}
        arguments = absent | _trl_arguments(scoring, self._gets_messages)
        parameters, are_texts = (
            inspect.signature(self._function).parameters,
            isinstance(arguments["completions"][0], str),
        )
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        try:
            with plugins.blaming(KEY, culprit):
                (values,) = results_of(
                    [self._function(**{k: v for k, v in arguments.items() if k not in self._arguments})]
                )
                values = _as_plain(values)
        except UserError as error:
            if are_texts and "string indices" in str(error):
                advice = (
                    f"It gets texts, as the row has. For messages, write {{name: {self._path}, as_messages: true}}."
                )
                raise UserError(f"{error}\n{advice}", KEY) from error.__cause__
            raise
        require(
            isinstance(values, list) and len(values) == len(episodes),
            f"{KEY}: {culprit} must return a list with a reward for each of its {len(episodes)} completions.",
            KEY,
        )
        # TRL takes NaN for None.
        return [None if value != value else _checked(value, culprit) for value in values]


def _as_plain(values: Any) -> Any:
    """A list for an array, a tensor, a tuple or a generator."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, tuple | Iterator) else values


def _trl_arguments(scoring: Scoring, as_messages: bool) -> dict[str, Any]:
    episodes, sampler = scoring.episodes, scoring.sampler
    library = sampler.replies.encoder.tokenizer.library

    def is_text(episode: Episode) -> bool:
        return episode.prompt.is_text and not (as_messages or episode.prompt.chat.tools)

    def completion(episode: Episode) -> Any:
        """TRL leaves the reasoning in the text, unless it has to parse that for tool calls."""
        if episode.prompt.chat.tools:
            return episode.messages
        text = library.decode(episode.ids, skip_special_tokens=True)
        return text if is_text(episode) else [{"role": "assistant", "content": text}]

    names = dict.fromkeys(name for episode in episodes for name in episode.prompt.row)
    values = {
        name: [e.prompt.row.get(name) for e in episodes] for name in names if name not in ("prompt", "completion")
    }
    values |= {
        "prompts": [e.prompt.text if is_text(e) else e.prompt.chat.messages for e in episodes],
        "completions": list(map(completion, episodes)),
        "completion_ids": [episode.ids for episode in episodes],
    }
    environments = [episode.environment for episode in episodes]
    return deepcopy(values) | {
        "trainer_state": TrainerState(epoch=sampler.epoch, global_step=sampler.step or 0, max_steps=sampler.steps),
        "log_metric": lambda name, value: scoring.metrics[name].append(float(value)),
        "log_extra": lambda column, values: scoring.columns.update({column: list(values)}),
        **({} if environments[0] is None else {"environments": environments}),
    }


class OfEnvironment(Reward):
    def __call__(self, scoring: Scoring) -> Values:
        values = []
        for episode in scoring.episodes:
            with plugins.blaming(ENVIRONMENT, culprit := f"{self.name}.get_reward, on {episode.prompt.place},"):
                values.append(_checked(results_of([episode.environment.get_reward()])[0], culprit, ENVIRONMENT))
        return values


def build_reward(named: Named, taken: list[str]) -> Reward:
    """It is logged under the last part of its name, with a number if that is `taken`."""
    path, arguments = Part.parse(named, KEY, (*REWARD_SCORES, "judge"))
    weight, name = arguments.pop("weight", 1.0), path.rpartition(".")[2]
    is_number = isinstance(weight, int | float) and math.isfinite(weight)
    require(is_number, f"{KEY}: the weight of {path} must be a number, not {weight}.", KEY)
    if path in REWARD_SCORES:
        require(not arguments, f"{KEY}: {path} takes a weight, and no {', '.join(arguments)}.", KEY)
        require(name not in taken, f"{KEY} has {name} twice. Give it once, with a weight.", KEY)
        return BuiltInScore(name, weight)
    reserved = {*taken, *(REWARD_SCORES if is_path(path) else ())}
    name = next(n for n in (name, *(f"{name}_{n}" for n in range(2, len(reserved) + 3))) if n not in reserved)
    return Function(name, weight, Part(path, arguments)) if is_path(path) else Judged(name, weight, arguments)
