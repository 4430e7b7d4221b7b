"""The functions that a model may call during a rollout: the user's own, and the methods of an environment."""

import inspect
import json
import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from ltune import plugins
from ltune.config.parts import check_name
from ltune.engine.tool_calls import Call
from ltune.errors import UserError, first_line, require
from ltune.rollouts.calling import TimeIsUp, awaited, results_of, within

TOOLS, ENVIRONMENT = "objective.tools", "objective.environment"


class Result(NamedTuple):
    text: str
    failed: bool = False


def _definition(name: str, function: Callable[..., Any], key: str) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(
            f"{key}: {name} needs a type for each argument, and a docstring that describes each under `Args:`. "
            f"{first_line(error)}",
            key,
        ) from None


def _methods(environment: Any) -> dict[str, Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {n: getattr(environment, n) for n in names if n not in ("reset", "get_reward") and not n.startswith("_")}


def _as_result(value: Any) -> Result:
    """A fault is the model's to read and to learn from."""
    if isinstance(value, BaseException):
        reason = "The call took too long." if isinstance(value, TimeIsUp | TimeoutError) else str(value)
        return Result(json.dumps({"error": reason or type(value).__name__}, ensure_ascii=False), failed=True)
    return Result(json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value))


class Toolbox:
    """The user's code is imported when it is first needed."""

    def __init__(self, tools: Sequence[str], environment: str | None) -> None:
        for path in tools:
            check_name(path, TOOLS)
        if environment is not None:
            check_name(environment, ENVIRONMENT)
        self._paths, self.environment = tools, environment
        self._instances: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._paths or self.environment)

    @cached_property
    def _functions(self) -> list[Any]:
        functions = [plugins.find(path, TOOLS) for path in self._paths]
        for path, function in zip(self._paths, functions, strict=True):
            require(inspect.isroutine(function), f"{TOOLS}: {path} is not a function.", TOOLS)
        return functions

    def environments(self, count: int) -> list[Any]:
        """One for each rollout, or else None for each. As in TRL, they are made once and reset often."""
        if not self.environment:
            return [None] * count
        with plugins.blaming(ENVIRONMENT, self.environment):
            make = plugins.find(self.environment, ENVIRONMENT)
            self._instances += [make() for _ in range(count - len(self._instances))]
        require(
            all(callable(getattr(instance, "reset", None)) for instance in self._instances[:1]),
            f"{ENVIRONMENT}: {self.environment} needs a method reset(self, **row).",
            ENVIRONMENT,
        )
        return self._instances[:count]

    @cached_property
    def definitions(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        found = [_definition(function.__name__, function, TOOLS) for function in self._functions]
        found += [_definition(*method, ENVIRONMENT) for method in _methods(self.environments(1)[0]).items()]
        names = [tool["function"]["name"] for tool in found]
        for name in names:
            require(names.count(name) == 1, f"{TOOLS}: two tools are named {name}. Rename one.", TOOLS)
        return found

    def reset(self, environment: Any, row: dict[str, Any], place: str, seed: int) -> str:
        """What it adds to the prompt. With the seed, one that draws its task gives a whole group the same one."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        with plugins.blaming(ENVIRONMENT, culprit := f"{self.environment}.reset, on {place},"):
            (added,) = results_of([environment.reset(**deepcopy(row))])
        require(isinstance(added, str | None), f"{ENVIRONMENT}: {culprit} must return text or None.", ENVIRONMENT)
        return added or ""

    def run(self, calls: list[tuple[Call, Any]], seconds: float | None) -> list[Result]:
        """Each call comes with its environment. Plain functions run in turn, and async ones all at once."""
        values: list[Any] = []
        for call, environment in calls:
            functions = {function.__name__: function for function in self._functions} | _methods(environment)
            try:
                if call.name not in functions:
                    raise LookupError(f"There is no tool {call.name}.")
                with within(seconds):
                    values.append(functions[call.name](**deepcopy(call.arguments)))
            except (Exception, TimeIsUp) as error:
                values.append(error)
        return list(map(_as_result, awaited(values, seconds)))
