"""The `Source` of a graph that reads all its own input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.data.batches import Batch
from monitrain.data.source import RanOut, ReadOptions, Source, logger
from monitrain.errors import UsageError


class GraphSource(Source):
    """Gives empty batches until `ran_out` is told of the end of the last epoch."""

    kind = "the graph"
    fed = rewindable = reads_ahead = False
    _just_rewound: bool

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._start_epoch(0)

    def bind(self, *args: Any, **kwargs: Any) -> None:
        """There are no columns to check; the feed checker names any input that is missing."""

    def peek(self, n: int) -> list[Batch]:
        return [] if self._exhausted or self.finished_epochs else [{} for _ in range(n)]

    def fill(self, buffers: Mapping[Any, np.ndarray], n: int) -> int:
        return 0 if self._exhausted or self.finished_epochs else n

    def advance(self, n: int) -> None:
        self.consumed += n
        self._read += n
        self._just_rewound = self._just_rewound and not n

    def ran_out(self, op: tf.Operation | None) -> RanOut:
        graph = self._graph
        if graph is None or op is None or op not in (graph.readers or self._all_readers):
            return RanOut.NOT_INPUT
        if self.consumed == 0:
            raise UsageError(f"The graph's input {op.name} is empty.")
        if not self._just_rewound:
            self._start_epoch(self._epoch + 1)
            stuck = graph.rewind(op)  # Also after the last epoch, so that more can follow.
            if stuck is None:
                self._just_rewound = True
                return RanOut.END if self.finished_epochs else RanOut.NEXT_EPOCH
            if self._options.epochs is not None and not self.finished_epochs:
                logger.warning(
                    f"The graph's input {stuck} ran out after epoch {self._epoch} of "
                    f"{self._options.epochs} and cannot be started again. Make it repeat in the "
                    "graph."
                )
        self._exhausted = True
        return RanOut.END

    @property
    def epoch(self) -> float:
        return self._epoch

    @property
    def total_batches(self) -> int | None:
        return None

    @property
    def finished_epochs(self) -> bool:
        return not self._options.allows(self._epoch)

    def close(self) -> None:
        pass

    def _specs(self) -> Mapping[Any, tf.TypeSpec | None]:
        return {}

    def _state(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "read": self._read, "passes": self._passes}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._start_epoch(state["epoch"])
        if "read" in state:
            self._read, self._passes = state["read"], state["passes"]
        else:  # Format 1 counts batches only from the start of the run.
            self._read, self._passes = state.get("consumed", 0), state["epoch"]

    def _start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._read = self._passes = 0  # The batches read, which began `_passes` epochs ago.
        self._exhausted = self._just_rewound = False

    def _graph_position(self) -> dict[str, int]:
        return {"batches": self._read, "passes": self._passes}
