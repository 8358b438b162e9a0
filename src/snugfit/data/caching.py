"""Keeping tokenised files between runs."""

import hashlib
import logging
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa

from snugfit.cache import cache_folder
from snugfit.data.render import Renderer
from snugfit.data.sources import Part
from snugfit.data.store import Store, write_store
from snugfit.data.tokenising import Recipe, Tokenising
from snugfit.errors import SnugfitError

logger = logging.getLogger(__name__)


def tokenised(part: Part, most_rows: int | None, recipe: Recipe, renderer: Renderer) -> Store:
    content = part.identity(most_rows), most_rows
    described = repr((_code_identity(), content, recipe, renderer.identity))
    name = hashlib.sha256(described.encode()).hexdigest()[:32] + ".arrow"

    def build(path: Path) -> Store:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Every rank may be writing these rows at once. Each renames a whole file of its own.
        draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            tokenising = Tokenising(recipe, renderer)
            write_store(draft, tokenising.examples(part, most_rows), tokenising.report)
            if (store := _open(path)) is not None:
                return store
            draft.replace(path)
            return Store(path)
        finally:
            with suppress(OSError):
                draft.unlink()

    path = cache_folder() / "data" / name
    try:
        store = _open(path)
        return build(path) if store is None else store
    except OSError as error:
        logger.warning("Tokens are not kept in %s: %s.", path.parent, error.strerror or error)
    try:
        with tempfile.TemporaryDirectory(prefix="snugfit-", ignore_cleanup_errors=True) as folder:
            return build(Path(folder, name))
    except OSError as error:
        raise SnugfitError(
            f"There is no room for the tokens of {part.name} ({error}). "
            "Set SNUGFIT_CACHE to a folder that has some."
        ) from error


def _open(path: Path) -> Store | None:
    """Nothing, if the file is missing or a crash has damaged it."""
    try:
        return Store(path)
    except (OSError, ValueError, pa.ArrowException):
        return None


@cache
def _code_identity() -> str:
    """A change to this package or to the libraries that render may change the tokens."""
    digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')}".encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
