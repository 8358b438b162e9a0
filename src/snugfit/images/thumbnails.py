"""Small copies of a prompt's images, for its samples and the report."""

import base64
import io
from functools import lru_cache

from snugfit.images.files import ImageFile

THUMBNAIL_SIDE = 160
MOST_THUMBNAILS = 4
"""Of one prompt."""


@lru_cache(maxsize=256)
def thumbnail(file: ImageFile) -> str:
    """A JPEG of the pixels alone, in base64."""
    image, content = file.decoded(), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.info.clear()
    image.save(content, "JPEG", quality=70)
    return base64.b64encode(content.getvalue()).decode()
