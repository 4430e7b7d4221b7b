"""Tokens as text, one at a time."""

from collections.abc import Callable, Sequence

BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 8


class Detokenizer:
    """What each token adds to the text before it.

    A token is decoded after the one before, since a text's first loses its space. That context is whole characters: a
    byte-fallback decoder gives up on a whole run of bytes if one of its characters is incomplete.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int] = ()) -> None:
        self._decode = decode
        endings = (list(prompt[-count:]) for count in range(1, _CONTEXT + 1))
        self._context = next((ids for ids in endings if BROKEN not in decode(ids)), [])
        self._pending: list[int] = []

    def _after_context(self, ids: list[int]) -> str:
        before, whole = self._decode(self._context), self._decode(self._context + ids)
        return whole[len(before) :] if whole.startswith(before) else self._decode(ids)

    def add(self, token: int) -> str:
        """Nothing until a character is complete."""
        self._pending.append(token)
        if (text := self.rest()).endswith(BROKEN):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What has been held back."""
        return self._after_context(self._pending)

    def spelled(self, token: int) -> str:
        """As it would read if it came next. Part of a character reads as the replacement character."""
        return self._decode([token]) if self._pending else self._after_context([token])


def without_prefix_of(text: str, endings: Sequence[str]) -> str:
    """Less its last characters, if they may yet grow into one of the endings."""
    lengths = (n for end in endings for n in range(min(len(end) - 1, len(text)), 0, -1) if text.endswith(end[:n]))
    return text[: len(text) - max(lengths, default=0)]
