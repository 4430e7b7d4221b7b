"""The user's own classes and functions, found by their dotted paths. A fault in one is a short error about its key."""

import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser

from ltune.config import Config
from ltune.config.parts import Named, Part
from ltune.config.yaml_text import in_jsonargparse
from ltune.errors import UserError, did_you_mean, first_line, require

T = TypeVar("T")


def allow_working_directory() -> None:
    """Last on the path, so that a file there never takes the place of a library."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    sys.path_importer_cache.pop(here, None)  # a notebook may have written the file just now


def fault_in(error: BaseException) -> str:
    """An exception, with the last line of the user's own code that it passed through."""
    libraries = ("<", sys.prefix, sys.base_prefix, str(Path(__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"


@contextmanager
def blaming(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{key}: {name} fails with {fault_in(error)}", key) from error


def find(path: str, key: str) -> Any:
    allow_working_directory()
    home, _, name = path.rpartition(".")
    with blaming(key, f"importing {home}"):
        try:
            owner = pkgutil.resolve_name(home)
        except ModuleNotFoundError as error:
            require(
                error.name != home.partition(".")[0],
                f"{key}: there is no module {error.name}. Put {error.name}.py in {Path.cwd()}, or install its package.",
                key,
            )
            raise
    origin = getattr(owner, "__file__", home)
    require(hasattr(owner, name), f"{key}: {origin} has no {name}.{did_you_mean(name, dir(owner))}", key)
    return getattr(owner, name)


def find_subclass(path: str, key: str, base: type[T]) -> type[T]:
    found = find(path, key)
    package = "ltune" if base.__module__.startswith("ltune.") else base.__module__.rpartition(".")[0]
    require(
        isinstance(found, type) and issubclass(found, base),
        f"{key}: {path} must be a subclass of {package}.{base.__name__}.",
        key,
    )
    return found


def check_call(target: Callable[..., Any], key: str, name: str, given: list[str], arguments: dict[str, Any]) -> None:
    """`given` names what ltune passes first, by position."""
    require(callable(target), f"{key}: {name} is not a function.", key)
    signature = inspect.signature(target)
    own = [p.name for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    own = own[len(given) :]
    try:
        signature.bind(*given, **arguments)
    except TypeError as error:
        hint = "".join(did_you_mean(argument, own) for argument in arguments if argument not in own)
        call = ", ".join([*given, *(f"{argument}=..." for argument in arguments)])
        takes = f"It takes: {', '.join(own)}." if own else "It takes no further arguments."
        raise UserError(f"{key}: {name}({call}) cannot be called: {error}. {takes}{hint}", key) from None


def _typed(target: type, key: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as their annotations ask for them, by LightningCLI's rules."""
    hints, converted = {}, dict(arguments)
    with suppress(NameError):  # an annotation that only a type checker can see
        hints = get_type_hints(target.__init__)  # type: ignore[misc]
    for name in arguments.keys() & hints.keys():
        parser = ArgumentParser(exit_on_error=False)
        try:
            parser.add_argument("--value", type=hints[name])
        except ValueError:  # no config can spell this type, so the value is passed on as it is
            continue
        try:
            with in_jsonargparse():
                converted[name] = parser.instantiate(parser.parse_object({"value": arguments[name]})).value
        except ArgumentError:
            expected = inspect.formatannotation(hints[name])
            raise UserError(f"{key}: {name} must be of type {expected}, not {arguments[name]!r}.", key) from None
    return converted


def construct(target: type[T], key: str, part: Part, **given: Any) -> T:
    """What ltune has `given` goes by name, as under LightningCLI, or else first."""
    try:
        inspect.signature(target).bind(**given, **part.arguments)
        first, named = [], given
    except TypeError:
        check_call(target, key, part.name, list(given), part.arguments)
        first, named = list(given.values()), {}
    with blaming(key, part.name):
        return target(*first, **named, **_typed(target, key, part.arguments))


def build(key: str, named: Named | None, base: type[T], config: Config) -> T:
    """`base`, or the subclass that the config names."""
    if named is None:
        return base(config)  # type: ignore[call-arg]
    part = Part.parse(named, key)
    built = construct(find_subclass(part.name, key, base), key, part, config=config)
    require(hasattr(built, "config"), f"{key}: {part.name}.__init__ must call super().__init__(config).", key)
    return built
