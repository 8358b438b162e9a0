"""Decoding images in threads before the step that reads them, within a bound on memory."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from snugfit.images.files import ImageFile

MAX_BYTES = 1 << 30
_THREADS = 4

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Holds what `decode` gives for the images that are expected. Any other is decoded on call."""

    def __init__(self, decode: Callable[[ImageFile], T]) -> None:
        self._decode = decode
        self._held: dict[ImageFile, Future[T]] = {}
        self._pool = ThreadPoolExecutor(_THREADS, "snugfit-images")

    def expect(self, images: Iterable[tuple[ImageFile, int]]) -> None:
        """Each comes with its bytes once decoded. The first that fit are held, and no others."""
        wanted, room = [], MAX_BYTES
        for file, size in dict(images).items():
            if (room := room - size) < 0:
                break
            wanted.append(file)
        for file in self._held.keys() - wanted:
            self._held.pop(file).cancel()
        for file in wanted:
            if file not in self._held:
                self._held[file] = self._pool.submit(self._decode, file)

    def get(self, file: ImageFile) -> T:
        held = self._held.get(file)
        return self._decode(file) if held is None else held.result()
