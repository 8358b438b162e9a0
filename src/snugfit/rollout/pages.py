"""The free pages of the cache."""

SCRATCH_PAGE = 0
"""Takes the writes of filler tokens, and belongs to no one."""


class PagePool:
    """Hands out pages to lists: a prefix's, or a request's own.

    A sliding-window layer writes round and round in the first `ring` pages of a list. Its cache
    has only the first `window_pages` pages, so each list must begin with some of those.

        layer with a window   0 1 2 3 4                   with a ring of two, two lists may be
        layer without         0 1 2 3 4 5 6 7 8           [1, 2, 5, 7] and [3, 4, 6]

    A recurrent layer's states are a ring of one page.
    """

    def __init__(self, pages: int, window_pages: int = 0, ring: int = 0) -> None:
        self._window_pages, self._ring = window_pages, ring
        free = range(pages - 1, SCRATCH_PAGE, -1)
        self._in_all_layers = [page for page in free if page < window_pages]
        self._others = [page for page in free if page >= window_pages]

    def __len__(self) -> int:
        return len(self._in_all_layers) + len(self._others)

    def fits(self, *growths: tuple[int, int]) -> bool:
        """Whether some lists can all grow. Each is given as the pages it has, and how many more."""
        in_rings = sum(max(0, min(more, self._ring - held)) for held, more in growths)
        wanted = sum(more for _, more in growths)
        return in_rings <= len(self._in_all_layers) and wanted <= len(self)

    def grow(self, pages: list[int], more: int) -> None:
        for _ in range(more):
            is_in_ring = len(pages) < self._ring
            pages.append(
                (self._in_all_layers if is_in_ring or not self._others else self._others).pop()
            )

    def release(self, pages: list[int]) -> None:
        for page in pages:
            (self._in_all_layers if page < self._window_pages else self._others).append(page)
        pages.clear()
