"""JSON lines and JSON arrays, read row by row and verbatim. The content decides which one a file is."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ltune.data.reading.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, Row, too_large
from ltune.data.reading.text_files import CHUNK, TextFile, read_lines, undecoded
from ltune.errors import UserError


class SpelledFloat(float):
    """A JSON number that remembers its spelling, so that 1.50 is trained as "1.50"."""

    spelling: str

    def __new__(cls, spelling: str) -> "SpelledFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(name for name in values if names.count(name) > 1)
        raise BadRow("repeated key", f'"{repeated}" comes twice in one object')
    return values


_DECODER = json.JSONDecoder(parse_float=SpelledFloat, object_pairs_hook=_object)
_SCANNER = json.JSONDecoder(parse_int=str)
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def _too_deep() -> BadRow:
    return BadRow("nested too deeply", f"the limit is {MAX_NESTING} levels")


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise _too_deep()


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow("invalid JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        raise BadRow("invalid JSON", "a number has too many digits") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    return value


def _row(line: int, text: str | BadRow) -> Row:
    if isinstance(text, BadRow):
        return Row(line, text)
    try:
        value = parse_json(text.removeprefix("\ufeff"))  # concatenated files keep their byte order marks
    except BadRow as fault:
        return Row(line, fault)
    return Row(line, value if isinstance(value, dict) else BadRow("not an object", 'expected {"key": ...}'))


def _read_values(path: Path, file: TextIO) -> Iterator[Row]:
    """Rows that span lines: an array, or objects one after another. A syntax error ends the file."""
    text, at, line, in_array, ended = "", 0, 1, False, False

    def fatal(position: int, problem: object) -> UserError:
        place = line + text.count("\n", at, position)
        return UserError(f"{path}:{place}: {problem}. The rows after it cannot be told apart; fix the file.")

    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            _, end = _SCANNER.raw_decode(text, at)
        except RecursionError:
            raise fatal(at, _too_deep()) from None
        except json.JSONDecodeError as error:
            if ended and at == len(text):
                if in_array:
                    raise fatal(at, "the array is not closed, so the file may be cut short") from None
                return
            may_continue = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if ended or not may_continue:
                raise fatal(error.pos, f"invalid JSON: {error.msg.removesuffix(' at')}") from None
            if len(text) - at > MAX_ROW_CHARACTERS:
                raise fatal(at, too_large()) from None
            more = file.read(CHUNK)
            text, at, ended = text[at:] + more, 0, not more
            continue
        yield _row(line, too_large() if end - at > MAX_ROW_CHARACTERS else undecoded(text[at:end]) or text[at:end])
        line, at = line + text.count("\n", at, end), end


def _has_a_row_per_line(start: str) -> bool:
    first, _, rest = start.lstrip().partition("\n")
    second = rest.lstrip()
    if first.startswith("["):
        return first.rstrip().endswith("]") and second.startswith(("[", "{"))
    return first.strip() != "{" and not (first.startswith("{") and second.startswith('"'))


def read_json(source: TextFile) -> Iterator[Row]:
    with source.open() as file:
        by_line = _has_a_row_per_line(file.read(CHUNK))
    with source.open() as file:
        if by_line:
            yield from (_row(number, line) for number, line in read_lines(file))
        else:
            yield from _read_values(source.path, file)
