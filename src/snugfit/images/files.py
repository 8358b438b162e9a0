"""An image as a file: checking it, knowing it by its pixels, and decoding it again later."""

import base64
import hashlib
import io
import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import unquote

import PIL.Image
import PIL.ImageOps

from snugfit.cache import cache_folder
from snugfit.config.values import user_path
from snugfit.errors import InputError, SnugfitError, first_line

MAX_PIXELS = 1 << 26
MAX_FILE_BYTES = 256 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
"""Not all that Pillow knows: for some, such as EPS, it would run another program."""
IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_DATA_URL = re.compile(r"(?i:data:[^,]*;base64,)|(?=(?:iVBORw0KGgo|/9j/[24])[\w+/]{48})")
"""Or nothing, before a PNG or a JPEG in bare base64."""

Size = tuple[int, int]
"""Width and height."""


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image that has been decoded once. It is equal to any other with the same pixels."""

    digest: bytes
    size: Size
    path: Path = field(repr=False, compare=False)

    def decoded(self) -> PIL.Image.Image:
        image = _decoded(self.path, str(self.path))
        if _digest(image) != self.digest:
            raise InputError(f"The image {self.path} has changed since the run read its data.")
        return image


def image_file(given: Any, folder: Path) -> ImageFile:
    """From a path relative to `folder`, a data URL, bytes, a PIL image, or a data set's struct."""
    if isinstance(given, dict) and given.keys() & {"bytes", "path"}:
        given = given.get("bytes") or given.get("path")
    if isinstance(given, PIL.Image.Image):
        return _held(_lossless(given))
    if isinstance(given, bytes | bytearray):
        return _held(bytes(given))
    if not isinstance(given, str | Path):
        raise InputError(
            f"an image must be a path, a data URL, bytes or a PIL image, but one is {given!r:.60}."
        )
    name = str(given).strip()
    if header := _DATA_URL.match(name):
        try:
            return _held(base64.b64decode(unquote(name[header.end() :])))
        except ValueError as error:
            raise InputError(f"an image's data URL is not valid base64 ({error}).") from error
    if name.startswith("file://"):
        path = Path(unquote(name.removeprefix("file://")))
    elif _URL.match(name):
        raise InputError(
            f"the image {name!r:.200} is a URL, and none is fetched. Download it and give its path."
        )
    else:
        path = folder / user_path(name)
    image = _decoded(path, f"{str(path)!r:.300}")
    return ImageFile(_digest(image), image.size, path)


def is_image(value: str | bytes, folder: Path) -> bool:
    """Whether it is an image's bytes, or the path of one that lies in `folder`. None is decoded."""
    if isinstance(value, str):
        if _DATA_URL.match(value):
            return not value.startswith("data:") or value.startswith("data:image/")
        # `Path.is_file` would raise for a text that is too long to be a name.
        return bool(IMAGE_NAME.search(value[-8:])) and os.path.isfile(folder / value)  # noqa: PTH113
    try:
        PIL.Image.open(io.BytesIO(value), formats=FORMATS)
    except Exception:  # A decoder may raise anything.
        return False
    return True


def file_state(path: Path) -> list[int]:
    """Changes whenever the file does. Empty if it is gone."""
    try:
        found = path.stat()
    except OSError:
        return []
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def _held(content: bytes) -> ImageFile:
    """An image that lies within a row goes to a file in the cache, so that rows stay small."""
    image = _decoded(io.BytesIO(content), "in the row")
    name = hashlib.sha256(content).hexdigest()
    path = cache_folder().absolute() / "images" / name[:2] / name[2:32]
    try:
        if not (path.is_file() and path.read_bytes() == content):
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as draft:
                draft.write(content)
            Path(draft.name).replace(path)
    except OSError as error:
        cause = f"There is no room for the images that the rows hold ({error})"
        raise SnugfitError(f"{cause}. Set SNUGFIT_CACHE to a folder that has some.") from error
    return ImageFile(_digest(image), image.size, path)


def _lossless(image: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    upright = _decoded(image, "in the row")
    upright.info.clear()  # or its transparency and profile would be saved with it
    upright.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _decoded(source: Path | io.BytesIO | PIL.Image.Image, name: str) -> PIL.Image.Image:
    """Upright and in RGB, as transformers' `load_image` gives it."""
    try:
        if isinstance(source, PIL.Image.Image):
            return _upright(source)
        if isinstance(source, Path):
            _check_file(source)
        with PIL.Image.open(source, formats=FORMATS) as image:
            return _upright(image)
    except PIL.Image.DecompressionBombError:
        cause = f"It has more than {MAX_PIXELS:,} pixels"
    except PIL.UnidentifiedImageError:
        cause = f"It is damaged, or in none of the formats {', '.join(FORMATS)}"
    except InputError as error:
        cause = str(error)
    except Exception as error:  # A decoder may raise anything on a damaged file.
        cause = getattr(error, "strerror", None) or f"It is damaged ({first_line(error)})"
    raise InputError(f"cannot read the image {name}. {cause}.")


def _check_file(path: Path) -> None:
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise InputError("It is not a file")
    if found.st_size > MAX_FILE_BYTES:
        raise InputError(f"It is larger than {MAX_FILE_BYTES >> 20} MiB")


def _upright(image: PIL.Image.Image) -> PIL.Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(
            f"It has {image.width} × {image.height} pixels; the most is {MAX_PIXELS:,}"
        )
    return PIL.ImageOps.exif_transpose(image).convert("RGB")


def _digest(image: PIL.Image.Image) -> bytes:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()[:16]
