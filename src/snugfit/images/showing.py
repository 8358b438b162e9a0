"""Images for others than the model: whole for a user's functions, and small for the report."""

import base64
import io
from functools import lru_cache
from typing import Any

import PIL.Image

from snugfit.images.files import ImageFile

THUMBNAIL_SIDE = 160
MOST_THUMBNAILS = 4
"""Of one prompt."""


def opened(value: Any, decoded: dict[ImageFile, PIL.Image.Image]) -> Any:
    """With a PIL image for each file in it. `decoded` keeps them, so that each is decoded once."""
    if isinstance(value, ImageFile):
        if value not in decoded:
            decoded[value] = value.decoded()
        return decoded[value]
    if type(value) is dict:
        return {key: opened(item, decoded) for key, item in value.items()}
    return [opened(item, decoded) for item in value] if type(value) is list else value


@lru_cache(maxsize=256)
def thumbnail(file: ImageFile) -> str:
    """A JPEG of the pixels alone, in base64."""
    image, content = file.decoded(), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.info.clear()
    image.save(content, "JPEG", quality=70)
    return base64.b64encode(content.getvalue()).decode()
