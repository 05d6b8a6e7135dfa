"""Recordings of work, as CUDA graphs that share one pool of memory."""

import torch

from tunewright.ops.replay import Work


class GraphRecorder:
    """`torch.cuda.graph` would wait for the card and empty the allocator's cache at each recording."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(usual)  # a recording resets the random state, which queued work has yet to read
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog goes on polling
            try:
                work()
            finally:
                graph.capture_end()
        usual.wait_stream(self._stream)
        return graph.replay
