"""Capture of functions as CUDA graphs, which replay all of their kernels with one launch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

# Below this fraction of free device memory, cached blocks are released before a capture, during which they cannot be.
_MIN_FREE_MEMORY_FRACTION = 0.2
# PyTorch's host allocator keeps a pointer to a graph whose capture was invalidated.
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []


class GraphCaptureError(RuntimeError):
    """A function could not be captured. The failed capture ran no kernel, and the device is still usable."""


class CudaGraphPool:
    """Captures functions as CUDA graphs that share one memory pool and one capture stream.

    A captured function must use tensors at fixed addresses, and must not synchronize with the host. Its Python code
    does not run on replay. A replay of any graph in the pool may overwrite the outputs of every graph in it.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._device = self._stream.device  # unlike `device`, it always has an index
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive

    def capture[T](self, function: Callable[[], T], warm_up_count: int = 1) -> Callable[[], T]:
        """Run `function` `warm_up_count` times, record it without running it, and return a function that replays it.

        A warm-up call has all its side effects. It compiles kernels and creates lazily initialized state, which cannot
        happen during capture. Every replay returns the same tensors. Raise GraphCaptureError if the capture fails.
        """
        for _ in range(warm_up_count):
            with self._use_capture_stream():
                function()
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        if free_bytes < _MIN_FREE_MEMORY_FRACTION * total_bytes:
            torch.cuda.empty_cache()
        with self._use_capture_stream(), _pause_garbage_collection():
            graph, outputs = self._record_graph(function)
        self._latest_graph = graph

        def replay_graph() -> T:
            graph.replay()
            return outputs

        return replay_graph

    def capture_lazily[T](self, function: Callable[[], T], warm_up_count: int = 1) -> Callable[[], T]:
        """Return a function each call of which has the effect of exactly one call of `function`.

        The first `warm_up_count` calls run eagerly. The next one captures the graph, and may raise GraphCaptureError.
        """
        eager_call_count = 0
        replay_graph: Callable[[], T] | None = None

        def run_function() -> T:
            nonlocal eager_call_count, replay_graph
            if eager_call_count < warm_up_count:
                with self._use_capture_stream():
                    outputs = function()
                eager_call_count += 1
                return outputs
            if replay_graph is None:
                replay_graph = self.capture(function, warm_up_count=0)
            return replay_graph()

        return run_function

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Run the block on the capture stream, in order with the work of the caller's stream."""
        caller_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller_stream)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            caller_stream.wait_stream(self._stream)

    def _record_graph[T](self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        pool = torch.cuda.graph_pool_handle() if self._latest_graph is None else self._latest_graph.pool()
        torch.clear_autocast_cache()  # the graph must cast the current weights, not read cached copies
        graph = _begin_capture(pool)
        try:
            try:
                outputs = function()
            finally:
                torch.clear_autocast_cache()  # the recorded casts have not run
                self._end_capture(graph, pool)
        except RuntimeError as error:
            raise GraphCaptureError(f"CUDA graph capture failed: {error.__context__ or error}") from error
        return graph, outputs

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        """End the capture. If CUDA has invalidated it, do the cleanup that PyTorch skips, and raise."""
        try:
            graph.capture_end()
        except RuntimeError:
            _invalidated_graphs.append(graph)
            self._latest_graph = None  # the host allocator would reject another capture into this pool
            with suppress(RuntimeError):  # raised if PyTorch has already done this
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            # The random generators stay in capture mode until a capture succeeds.
            trivial_graph = _begin_capture(None)
            torch.zeros(1, device=self._device)  # PyTorch warns about a graph without kernels
            trivial_graph.capture_end()
            raise


def _begin_capture(pool: tuple[int, int] | None) -> torch.cuda.CUDAGraph:
    # The first capture allocates the random generator's graph state, which is later updated outside inference mode.
    with torch.inference_mode(False):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    return graph


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector: destroying an unreachable graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
