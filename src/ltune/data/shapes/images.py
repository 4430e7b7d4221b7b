"""Images in rows: where each one is, and its place in the chat.

A message that has any holds a `MARK` for each in its text, and the pictures, in that order, under `images`.
"""

import base64
import binascii
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from ltune.data.reading.rows import BadRow, counted
from ltune.data.shapes.keys import is_empty, snake
from ltune.data.shapes.records import Conversation, Message, as_text, parsed
from ltune.images.pictures import SUFFIXES, BadImage, Picture

MARK = "<image>"
COLUMNS = tuple(f"image{ending}" for ending in ("", "s", "_path", "_paths", "_url", "_urls"))
PLACES = ("bytes", "base64", "data", "path", "url", "image", "image_url", "source")
"""The keys under which an object may hold an image, or a further object that does."""

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadRow("damaged image", "its base64 is invalid") from None


def picture_in(value: Any, folder: str | None) -> Picture:
    """A path is relative to `folder`. Without one, the value is a client's, and must hold the image itself."""
    if isinstance(value, dict):
        given = {snake(key): item for key, item in value.items() if not is_empty(item)}
        if not (key := next((key for key in PLACES if key in given), None)):
            raise BadRow("invalid image", "it needs a path, bytes or a data URL")
        is_bare = key in PLACES[:3] and isinstance(given[key], str) and not _DATA_URL.match(given[key])
        return picture_in(_from_base64(given[key]) if is_bare else given[key], folder)
    if isinstance(value, bytes):
        return Picture(value, is_data=folder is not None)
    if not isinstance(value, str | Path):
        raise BadRow("invalid image", f"it is a {type(value).__name__}, and not a path, a file's bytes or a data URL")
    name = as_text(value, "an image's path").strip()
    if start := _DATA_URL.match(name):
        return picture_in(_from_base64(name[start.end() :]), folder)
    if folder is None:
        raise BadRow("an image by name", "no URL or path is read. Send the image itself, as data:image/jpeg;base64,...")
    if name.startswith("file://"):
        name = unquote(urlparse(name).path)
    elif re.match(r"[a-zA-Z][\w+.-]+://", name):
        raise BadRow("an image at a URL", f"ltune fetches none. Download {name[:200]}, and give its path")
    return Picture(str(Path(folder, name).absolute()), is_data=True)


def named_picture(name: str) -> Picture:
    """One that the user names in a command. It is read now, and checked."""
    try:
        picture = picture_in(os.path.expanduser(name), "")  # noqa: PTH111
    except BadRow as fault:
        raise BadImage(fault.reason, fault.detail) from None
    picture.open()
    return Picture(picture.content())


def listed_images(value: Any, column: str) -> list[Any]:
    """A cell has none, one or a list, which a CSV holds as JSON text."""
    if isinstance(value, str) and re.match(r'\s*(\[\s*["{\]]|\{\s*")', value):
        value = parsed(value, column)
    return [item for item in (value if isinstance(value, list) else [value]) if not is_empty(item)]


def is_image_file(value: Any, folder: str) -> bool:
    """Whether a cell, or the first entry of its list, names one that is there."""
    name = value[0] if isinstance(value, list) and value else value
    # Unlike pathlib's, this never raises for a text that is no path.
    return isinstance(name, str) and name.lower().endswith(SUFFIXES) and os.path.isfile(Path(folder, name))  # noqa: PTH113


def with_pictures(messages: list[Message], beside: list[Any] | None, folder: str | None) -> list[Message]:
    """`beside` are those of the row's image column, if it has one. They take the marks and the parts that name none.

    Without any such place, they open the first user's message. Here, a message's `images` are still its parts, each
    under the offset of its mark.
    """
    has_marks = beside is not None
    places = [
        [m.get("images", {}).get(found.start()) for found in re.finditer(MARK, m["content"])]
        if "images" in m or (has_marks and m["role"] == "user")
        else []
        for m in messages
    ]
    beside, messages, free = beside or [], list(messages), sum(own.count(None) for own in places)
    first = next((n for n, message in enumerate(messages) if message["role"] == "user"), None)
    if beside and not free and first is not None:
        messages[first] = messages[first] | {"content": MARK * len(beside) + messages[first]["content"]}
        places[first] = [None] * len(beside) + places[first]
    elif free != len(beside):
        detail = f"the text has {counted(free, 'place')} for one, such as {MARK}, and the row has {len(beside)}"
        raise BadRow("images and their places differ in number", detail)
    waiting = iter(beside)
    for n, own in enumerate(places):
        if own and messages[n]["role"] not in ("user", "tool"):
            raise BadRow("a misplaced image", f"message {n + 1} is the {messages[n]['role']}'s. Put it in the user's")
        if own:
            pictures = [picture_in(next(waiting) if value is None else value, folder) for value in own]
            messages[n] = messages[n] | {"images": pictures}
    return messages


def asking(text: str, pictures: list[Picture]) -> Message:
    """A user's message. The pictures come first, unless the text has a mark for each."""
    marks = "" if text.count(MARK) == len(pictures) else MARK * len(pictures)
    return {"role": "user", "content": marks + text} | ({"images": pictures} if pictures else {})


def as_parts(message: Message) -> list[str | Picture]:
    """Its texts and pictures, in their order."""
    if "images" not in message:
        return [message["content"]]
    first, *texts = message["content"].split(MARK, len(message["images"]))
    parts = (part for pair in zip(message["images"], texts, strict=False) for part in pair)
    return [part for part in (first, *parts) if part]


def pictures_in(record: Any) -> Iterator[Picture]:
    """Of a conversation, or of a record that holds some."""
    if isinstance(record, Conversation):
        yield from (picture for message in record.messages for picture in message.get("images", ()))
    elif isinstance(record, tuple):
        yield from (picture for field in record for picture in pictures_in(field))


def without_content(value: Any) -> Any:
    """A row as it is shown and stored, with a note in the place of each image that it holds."""
    if isinstance(value, dict):
        is_source = not {"media_type", "mime_type"}.isdisjoint(map(snake, value))
        return {key: "<an image>" if is_source and key == "data" else without_content(v) for key, v in value.items()}
    if isinstance(value, list):
        return list(map(without_content, value))
    is_image = isinstance(value, bytes) or (isinstance(value, str) and _DATA_URL.match(value))
    return "<an image>" if is_image else value
