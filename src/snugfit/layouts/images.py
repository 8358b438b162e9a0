"""A row's images: which they are, and where in its messages each stands."""

import ast
import re
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import PIL.Image

from snugfit.chat.conversation import as_messages, is_assistant
from snugfit.chat.examples import Message, Text
from snugfit.chat.images import IMAGES, image_files, messages_of
from snugfit.errors import InputError
from snugfit.images.files import IMAGE_NAME, ImageFile, image_file, is_image
from snugfit.layouts.records import Record, RefusedKeyError, is_empty, structured

MAX_IMAGES = 256
TAG = "<image>"
"""ShareGPT's and LLaVA's mark for an image's place."""

_LISTED = re.compile(r"""\s*(\[\s*[\]"'{]|\{\s*")""")
_FOR_IMAGES = re.compile(r"image|img|photo|picture|file_?name", re.IGNORECASE)


class RowImages:
    """Reads one row's images. Paths are relative to `folder`.

    If the model can take none, `obstacle` says why.
    """

    def __init__(self, folder: Path, obstacle: str | None) -> None:
        self._folder, self._obstacle = folder, obstacle
        self.files: list[ImageFile] = []
        self._held: dict[int, tuple[Any, ImageFile]] = {}

    def placed(self, record: Record, key: str, column: list[Any]) -> Record:
        """The record with files in its messages. The column `key` fills places that name none."""
        if not (column or any(message.get(IMAGES) for message in record.messages())):
            return record
        if self._obstacle:
            raise RefusedKeyError(f"the row has an image, but {self._obstacle}", key)
        if record.prompt is None:
            raise InputError("an image needs a prompt to stand in, and a text has none.")
        texts = _with_places([as_messages(record.prompt, "user"), *record.completions], len(column))
        _check(texts, len(column))
        waiting = iter(column)

        def filled(message: Message) -> Message:
            places = message.get(IMAGES) or ()
            files = [(at, self._read(next(waiting) if one is None else one)) for at, one in places]
            return message | {IMAGES: files} if files else message

        prompt, *completions = (t if isinstance(t, str) else [*map(filled, t)] for t in texts)
        return replace(record, prompt=prompt, completions=tuple(completions))

    def is_overlooked(self, key: str, value: Any) -> bool:
        """Whether an unread column holds images, or names some that the model could see."""
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str | bytes):
            is_named = isinstance(first, str) and IMAGE_NAME.search(first[-8:])
            is_meant = is_named and _FOR_IMAGES.search(key)
            return not self._obstacle and bool(is_meant or is_image(first, self._folder))
        is_struct = isinstance(first, dict) and first.keys() == {"bytes", "path"}
        return (is_struct and _is_one(first)) or isinstance(first, PIL.Image.Image)

    def lightened(self, value: Any) -> Any:
        """A column's value, with a file for each image that it held itself."""
        if id(value) in self._held:
            return self._held[id(value)][1]
        if isinstance(value, dict):
            return {key: self.lightened(item) for key, item in value.items()}
        return type(value)(map(self.lightened, value)) if type(value) in (list, tuple) else value

    def _read(self, given: Any) -> ImageFile:
        self.files.append(file := image_file(given, self._folder))
        if not isinstance(given, str | Path) or str(given).startswith("data:"):
            self._held[id(given)] = given, file  # kept, so that no other value gets its id
        return file


def listed(value: Any, name: str) -> list[Any]:
    """A column's images. In a table, a list of them is JSON text, or Python's from pandas."""
    if isinstance(value, str) and _LISTED.match(value):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            value = value if '"' in value else ast.literal_eval(value.strip())
        value = structured(value, name)
    return [one for one in (value if isinstance(value, list | tuple) else [value]) if _is_one(one)]


def _is_one(value: Any) -> bool:
    if isinstance(value, dict):
        return any(item is not None for item in value.values())
    return not (isinstance(value, str | float | None) and is_empty(value))


def _with_places(texts: list[Text], count: int) -> list[Text]:
    """Without image parts, tags give the places. Without tags, all open the first question."""
    messages = messages_of(texts)
    if any(message.get(IMAGES) for message in messages):
        return texts
    if any(TAG in message["content"] for message in messages if not is_assistant(message)):
        return [text if isinstance(text, str) else [*map(_untagged, text)] for text in texts]
    first = next((message for message in messages if message["role"] == "user"), None)
    if first is None:
        raise InputError("the row has images, but no message from the user for them to stand in.")
    opened = first | {IMAGES: [(0, None)] * count}
    return [t if isinstance(t, str) else [opened if m is first else m for m in t] for t in texts]


def _untagged(message: Message) -> Message:
    if is_assistant(message) or TAG not in message["content"]:
        return message
    pieces = message["content"].split(TAG)
    places = [(offset, None) for offset in accumulate(map(len, pieces[:-1]))]
    return message | {"content": "".join(pieces), IMAGES: places}


def _check(texts: list[Text], count: int) -> None:
    given: list[Any] = image_files(*texts)
    if (places := sum(one is None for one in given)) != count:
        raise InputError(
            f"the row lists {count} image{'s' * (count != 1)}, but its messages have {places} "
            f"place{'s' * (places != 1)} for one: image parts that name none, or else {TAG} tags."
        )
    if len(given) > MAX_IMAGES:
        raise InputError(f"the row has {len(given)} images. The most is {MAX_IMAGES}.")
    if any(is_assistant(message) and message.get(IMAGES) for message in messages_of(texts)):
        raise InputError("images in the assistant's messages are not implemented.")
    if len(texts) > 2 and image_files(*texts[1:]):
        raise InputError("images after the prompt that a pair's sides share are not implemented.")
