"""`Puller`: takes batches from the graph's iterators, for a step that is then fed them."""

import queue
import threading
from collections.abc import Generator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun
from monitrain.compiler.draft import Draft
from monitrain.compiler.reading import outputs_of, runs_in_parallel
from monitrain.graph import Signature

Batch = dict[tf.Tensor, np.ndarray]

_FEWEST_ROWS = 4  # To hand over at once, as each handover costs a call of the compiled loop.


class Puller:
    """Runs `readers` and nothing else.

    Attributes:
        taken: How many batches the latest `fill` took.
    """

    def __init__(self, session: tf.compat.v1.Session, readers: Sequence[tf.Operation]) -> None:
        self.taken = 0
        self._tensors = outputs_of(readers)
        draft = Draft(session.graph, Signature((), tuple(op.inputs[0] for op in readers)))
        with draft.graph.as_default():
            draft.fetches = [
                t for pair in zip(readers, draft.fetches, strict=True) for t in _read_here(*pair)
            ]
        endpoints = draft.install(session).endpoints([], draft.fetches)
        # A pipeline runs its functions as its first caller does, and inline would be one by one.
        inline = not any(map(runs_in_parallel, readers))
        self._read = PreparedRun(session, endpoints, inline=inline)

    def pull(self) -> list[np.ndarray]:
        return list(map(np.asarray, self._read.run([])))

    def fill(
        self, buffers: Mapping[tf.Tensor, np.ndarray], count: int
    ) -> Generator[int | Batch, None, None]:
        """Write `count` batches to the rows of `buffers`, while the caller uses those before.

        Yields how many rows are ready. A batch of another shape is yielded itself, and is the last.
        An error is raised after the rows before it were yielded. Closing it stops the reading.
        """
        news: queue.SimpleQueue[int | Batch | Exception | None] = queue.SimpleQueue()
        columns, stop = [buffers[tensor] for tensor in self._tensors], threading.Event()
        shapes = [column.shape[1:] for column in columns]

        def read() -> None:
            row = 0
            last: Batch | Exception | None = None
            try:
                while row < count and not stop.is_set():
                    values = self.pull()
                    self.taken += 1
                    if [value.shape for value in values] != shapes:
                        last = dict(zip(self._tensors, values, strict=True))
                        break
                    for column, value in zip(columns, values, strict=True):
                        column[row] = value
                    if (row := row + 1) % _FEWEST_ROWS == 0:
                        news.put(row)
            except Exception as error:
                last = error
            for item in (row, last):
                news.put(item)

        self.taken = 0
        thread = threading.Thread(target=read, name="monitrain input", daemon=True)
        thread.start()
        try:
            ready = 0
            while isinstance(item := news.get(), int):
                ready = item
                if news.empty():
                    yield ready
            yield ready
            if isinstance(item, Exception):
                raise item
            if item is not None:
                yield item
        finally:
            stop.set()
            thread.join()


def _read_here(reader: tf.Operation, iterator: tf.Tensor) -> list[tf.Tensor]:
    """`reader` without its hop to another thread. It keeps the name, which errors give."""
    structure = {key: reader.get_attr(key) for key in ("output_types", "output_shapes")}
    return tf.raw_ops.IteratorGetNextSync(iterator=iterator, name=reader.name, **structure)
