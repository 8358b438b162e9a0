"""CUDA graphs that notice when the memory they read has moved."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor


class Graphs:
    """A graph fixes addresses, and a stale one reads freed memory without any error."""

    def __init__(self) -> None:
        self.captures = 0
        self._addresses: tuple[int, ...] = ()
        self._graphs: dict[Hashable, tuple[tuple[int, ...], torch.cuda.CUDAGraph]] = {}
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def depend_on(self, tensors: Iterable[Tensor]) -> None:
        """Name what the graphs read, whenever any of it may have moved."""
        self._addresses = tuple(tensor.data_ptr() for tensor in tensors)

    def replay_of(self, key: Hashable, function: Callable[[], None]) -> Callable[[], None]:
        """`function` as a graph. It may be run once to warm up, so its inputs must be harmless."""
        addresses, graph = self._graphs.get(key, (None, None))
        if graph is None or addresses != self._addresses:
            # A stale graph is kept until now: the pool is reused only while a graph holds it.
            graph = self._capture(function, warm_up=graph is None)
            self._graphs[key] = (self._addresses, graph)
        return graph.replay

    def _capture(self, function: Callable[[], None], warm_up: bool) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if warm_up:
                # Neither this stream nor a capture can reuse memory that the allocator holds idle.
                _release_idle_memory()
                function()
                _release_idle_memory()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self.captures += 1
        return graph


def _release_idle_memory() -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
