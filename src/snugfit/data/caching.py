"""Tokenising a file on all cores, and keeping its tokens between runs."""

import fcntl
import hashlib
import logging
import pickle
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from snugfit.cache import cache_folder
from snugfit.data.dataset import (
    Report,
    Store,
    has_same_images,
    read_store,
    record_batch,
    write_store,
)
from snugfit.data.render import Renderer
from snugfit.data.tokenising import Recipe, RowTokeniser
from snugfit.data.workers import parallel_map
from snugfit.errors import InputError, SnugfitError
from snugfit.layouts.interpreting import IMAGE_COLUMNS
from snugfit.readers.rows import NumberedRows, Row
from snugfit.readers.sources import Part

logger = logging.getLogger(__name__)

CHUNK_ROWS, CHUNK_BYTES = 4096, 2 << 20
_IMAGE_ROW_BYTES = 32 << 10
"""What a row that may name an image counts as, since decoding one is slow."""
SECONDS_BEFORE_PROGRESS, _SECONDS_BETWEEN_PROGRESS = 2.0, 10.0

_Chunk = list[tuple[int, Row]]


def tokenised(part: Part, most_rows: int | None, recipe: Recipe, renderer: Renderer) -> Store:
    content = part.identity(most_rows), most_rows, renderer.images and part.folder
    described = repr((_code_identity(), content, recipe, renderer.identity))
    name = hashlib.sha256(described.encode()).hexdigest()[:32] + ".arrow"

    def build(path: Path) -> Store:
        # Where files cannot be locked, ranks write at once. Each renames a whole file of its own.
        report = Report()
        rows = islice(part.rows(recipe.known_columns, report.remarks.append), most_rows)
        with TemporaryDirectory(".partial", dir=path.parent, ignore_cleanup_errors=True) as folder:
            with closing(_batches(rows, part, recipe, renderer, report)) as batches:
                write_store(draft := Path(folder, name), batches, report)
            return _open(path) or read_store(draft.replace(path))

    path = cache_folder() / "data" / name
    if store := _open(path):
        return store
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(cache_folder() / "locks" / path.stem, part.name):
            return _open(path) or build(path)
    except OSError as error:
        logger.warning("Tokens are not kept in %s: %s.", path.parent, error.strerror or error)
    try:
        with TemporaryDirectory(prefix="snugfit-", ignore_cleanup_errors=True) as folder:
            return build(Path(folder, name))
    except OSError as error:
        cause = f"There is no room for the tokens of {part.name} ({error})"
        raise SnugfitError(f"{cause}. Set SNUGFIT_CACHE to a folder that has some.") from error


def _batches(
    rows: NumberedRows, part: Part, recipe: Recipe, renderer: Renderer, report: Report
) -> Generator[tuple[pa.RecordBatch, set[Path]], None, None]:
    """This process reads the rows, and workers tokenise them a chunk at a time."""
    unreadable: list[InputError] = []
    name, maps_images = part.name, any(ours in IMAGE_COLUMNS for ours, _ in recipe.renames)

    def chunks() -> Iterator[_Chunk]:
        chunk, size = [], 0
        try:
            for row in rows:
                chunk.append(row)
                size += len(pickled := pickle.dumps(row))
                if renderer.images and (maps_images or b"image" in pickled.lower()):
                    size += _IMAGE_ROW_BYTES
                if len(chunk) == CHUNK_ROWS or size > CHUNK_BYTES:
                    yield chunk
                    chunk, size = [], 0
        except InputError as error:
            unreadable.append(error)  # a fault in an earlier row is to be named first
        yield chunk

    def tokenise(chunk: _Chunk) -> tuple[pa.RecordBatch, set[Path], Report]:
        tokeniser = RowTokeniser(recipe, renderer, part.folder)
        batch = record_batch(tokeniser.examples(chunk, name))
        return batch, tokeniser.image_paths, tokeniser.report

    due = time.monotonic() + SECONDS_BEFORE_PROGRESS
    for batch, image_paths, account in parallel_map(tokenise, chunks()):
        report.merge(account)
        yield batch, image_paths
        if time.monotonic() >= due:
            logger.info("%s: tokenised %s rows so far.", name, f"{report.read:,}")
            due = time.monotonic() + _SECONDS_BETWEEN_PROGRESS
    if unreadable:
        raise unreadable[0]


@contextmanager
def _locked(path: Path, name: str) -> Iterator[None]:
    """So that one rank tokenises while the others wait. Without a lock, each does."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            lock = stack.enter_context(path.open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("%s: waiting for another process to tokenise it.", name)
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _open(path: Path) -> Store | None:
    """Nothing, if the file is missing, a crash has damaged it, or an image has changed."""
    try:
        return read_store(path) if has_same_images(path) else None
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException):
        return None


@cache
def _code_identity() -> str:
    """A change to snugfit or to the libraries that render may change the tokens."""
    digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')}".encode())
    for file in sorted(Path(str(files("snugfit"))).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
