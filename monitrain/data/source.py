"""`Source`: the one interface through which every kind of data is read."""

import abc
import dataclasses
import enum
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.data.batches import Batch, label, sparse_value
from monitrain.data.graph_iterators import GraphIterators
from monitrain.errors import CheckpointError, UsageError, unknown_name
from monitrain.graph import Fetch, reads_input

logger = logging.getLogger("monitrain")

STATE_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How many passes to make, which share of the data to take, and what messages call it."""

    epochs: int | None
    worker: int
    workers: int
    role: str
    session_config: Any = None

    def __post_init__(self) -> None:
        if not 0 <= self.worker < self.workers:
            raise UsageError(f"There is no share {self.worker} of {self.workers} of {self.role}.")

    def allows(self, epoch: int) -> bool:
        return self.epochs is None or epoch < self.epochs


class RanOut(enum.Enum):
    """What an `OutOfRangeError` meant."""

    NOT_INPUT = enum.auto()  # It did not come from the training input.
    NEXT_EPOCH = enum.auto()  # Another epoch has begun, so the step can be tried again.
    END = enum.auto()


def _same_kind(state: Mapping[str, Any], kind: str, role: str) -> bool:
    """Whether `state` is a position in data of this kind; warn if it is not."""
    if state["version"] > STATE_VERSION:
        raise CheckpointError(
            f"The position in the {role} was saved by a newer monitrain, in format "
            f"{state['version']}. Upgrade monitrain to resume this run."
        )
    if state["kind"] != kind:
        logger.warning(
            f"The {role} came from {state['kind']} and now comes from {kind}, "
            f"so epoch {state['epoch'] + 1} starts again."
        )
    return bool(state["kind"] == kind)


class Source(abc.ABC):
    """Batches that can be looked at before they are consumed. Only `advance` moves the position.

    The graph may have iterators too, beside the fed batches or instead of them. For those, call
    `attach` while the graph is open, then `start` and `restore_iterators` in each new session.

    Attributes:
        fed: Whether batches hold values. They are empty if the graph reads all its own input.
        reads_ahead: Whether a batch may be made before the steps ahead of it have run. Python code
            may look at the weights, so peek at its batches only when they are due.
        can_repeat: Whether the data is all at hand, and so repeats unless told how often.
        consumed: How many batches were consumed, before a resume included.
        rewindable: Whether the data can be read more than once.
        endless: Whether one pass is known never to end.
        waiting: Whether the user's code is making a batch now. The position is safe to save.
        arrays: The whole dense columns, if the data is arrays.
    """

    kind: str
    fed = rewindable = reads_ahead = True
    can_repeat = endless = waiting = False
    arrays: Mapping[Any, Any] | None = None

    def __init__(self, options: ReadOptions) -> None:
        self.consumed = 0
        self._options = options
        self._names: tuple[str, ...] | None = None
        self._required: tuple[str, ...] = ()
        self._sparse: set[str] = set()
        self._graph: GraphIterators | None = None
        self._all_readers: list[tf.Operation] = []
        self._saved_iterators: Mapping[str, Any] | None = None  # Loaded, and not yet restored.
        self._new_session = False

    def set_epochs(self, epochs: int | None) -> None:
        """Change how many passes to make; None repeats for ever."""
        self._options = dataclasses.replace(self._options, epochs=epochs)

    def attach(self, graph: tf.Graph, fetches: Sequence[Fetch], feeds: Sequence[tf.Tensor]) -> None:
        """Take charge of the graph's iterators. `fetches` and `feeds` are those of a whole step."""
        self._all_readers = list(filter(reads_input, graph.get_operations()))
        self._graph = GraphIterators(fetches, feeds, self._all_readers)

    @property
    def fills_blocks(self) -> bool:
        """Whether `fill` may be asked for the batches of many steps."""
        return self.reads_ahead or not self.fed

    @property
    def readers(self) -> list[tf.Operation]:
        """The ops of the step that use up input inside the graph."""
        return self._graph.readers if self._graph else []

    def start(self, session: tf.compat.v1.Session) -> None:
        """Initialise the step's iterators in a new session, before any hook could read them."""
        if self._graph:
            self._graph.start(session, others=self._only_hooks_read)
            self._new_session = True

    def initialise(self, trial: tf.compat.v1.Session) -> None:
        """Initialise the step's iterators in a session that is only for trying the step."""
        if self._graph:
            self._graph.initialise(trial)

    def restore_iterators(self) -> None:
        """Move the graph's iterators to the loaded position, once hooks have initialised theirs."""
        if self._graph and (self._new_session or self._saved_iterators):
            self._graph.restore(self._saved_iterators, **self._graph_position())
            self._saved_iterators, self._new_session = None, False

    def distrust_iterators(self) -> None:
        """The step's iterators were read too far, so a resume must count its way to the place."""
        if self._graph:
            self._graph.read_too_far = True

    def ran_out(self, op: tf.Operation | None) -> RanOut:
        """Say what an `OutOfRangeError` from `op` meant, and begin the next epoch if one is due."""
        if op is None or op not in self.readers:
            return RanOut.NOT_INPUT
        if self.consumed == 0:
            raise UsageError(f"The graph's input {op.name} is empty.")
        return RanOut.END

    def bind(self, inputs: Collection[str], *, required: Iterable[str]) -> None:
        """Give the model's inputs, or just their names. Every batch is checked against them."""
        self._names, self._required = tuple(inputs), tuple(required)
        tensors = inputs.items() if isinstance(inputs, Mapping) else ()
        self._sparse = {name for name, tensor in tensors if isinstance(tensor, tf.SparseTensor)}

    @abc.abstractmethod
    def peek(self, n: int) -> list[Batch]:
        """The next `n` batches, or those before the end or an error. An error next is raised."""

    def samples(self) -> list[Batch]:
        """Batches worth trying before a long run: the first, and for arrays a shorter last one."""
        return self.peek(1)

    @abc.abstractmethod
    def fill(self, buffers: Mapping[Any, np.ndarray], n: int) -> int:
        """Write up to `n` of the next batches to the rows of `buffers`, and return how many.

        It stops before the end, an error, another shape, or a value that the cast would change.
        Without `reads_ahead` it writes only the batches already peeked, or else one.
        """

    @abc.abstractmethod
    def advance(self, n: int) -> None:
        """Consume the next `n` batches."""

    @property
    @abc.abstractmethod
    def epoch(self) -> float:
        """Progress in epochs; a whole number while the length of an epoch is unknown."""

    @property
    @abc.abstractmethod
    def total_batches(self) -> int | None:
        """What `consumed` will be at the end, where that is known."""

    @property
    @abc.abstractmethod
    def finished_epochs(self) -> bool:
        """Whether all the epochs asked for were consumed, as opposed to the data running dry."""

    @property
    def inexact(self) -> str | None:
        """Which part of the data cannot resume exactly, and why. Ask after `restore_iterators`."""
        return self._inexact() or (
            self._graph.inexact(others=self._only_hooks_read) if self._graph else None
        )

    def state_dict(self) -> dict[str, Any]:
        """The position of the consumed batches, as JSON whose leaves may also be bytes."""
        common = {"version": STATE_VERSION, "kind": self.kind, "consumed": self.consumed}
        iterators = self._saved_iterators or (self._graph.state_dict() if self._graph else {})
        return common | self._state() | dict(iterators)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if _same_kind(state, self.kind, self._options.role):
            self._restore(state)
            iterators = {key: state[key] for key in ("iterators", "pipelines") if key in state}
            self._saved_iterators = iterators if state.get("iterators") else None
        else:
            self._start_epoch(state["epoch"])
        self.consumed = state.get("consumed", 0)

    def facts(self) -> dict[str, Any]:
        """Those of `input_shape`, `num_classes` (a function) and `specs` that the data tells."""
        specs = {key: spec for key, spec in self._specs().items() if isinstance(spec, tf.TypeSpec)}
        if not specs:
            return {}
        shape = specs.get("x", next(iter(specs.values()))).shape
        known = {"input_shape": tuple(shape.as_list()[1:])} if shape.rank else {}
        return {"specs": specs, **known}

    @abc.abstractmethod
    def close(self) -> None:
        """Free threads, sessions and memory."""

    @abc.abstractmethod
    def _specs(self) -> Mapping[Any, tf.TypeSpec | None]: ...

    @abc.abstractmethod
    def _state(self) -> dict[str, Any]:
        """The position, with the number of finished epochs under "epoch"."""

    @abc.abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def _start_epoch(self, epoch: int) -> None: ...

    def _from_scipy(self, key: Any, matrix: Any) -> Any:
        """A SciPy matrix, as the input of this name takes it."""
        is_sparse = isinstance(key, tf.SparseTensor) or key in self._sparse
        return sparse_value(matrix) if is_sparse else matrix.toarray()

    def _inexact(self) -> str | None:
        return None

    def _graph_position(self) -> dict[str, int]:
        """How far to read in a pipeline of the graph whose saved state cannot be used."""
        return {"batches": self.consumed}

    @property
    def _only_hooks_read(self) -> bool:
        """Whether the step takes no input, as when hooks run a GAN's updates."""
        return not self.fed and not self.readers

    def _check_columns(self, columns: Collection[Any], where: str = "The") -> None:
        if self._names is None:
            return
        unknown = [key for key in columns if key not in self._names]
        missing = [name for name in self._required if name not in columns]
        if unknown or missing:
            problems = [unknown_name("input", label(key), self._names) for key in unknown]
            if missing:
                problems.append(
                    f"It has no {', '.join(map(repr, missing))}, which the model needs; "
                    f"it has {', '.join(repr(label(key)) for key in columns) or 'nothing'}."
                )
            title = f"{where} {self._options.role} does not match the model's inputs."
            raise UsageError("\n  ".join([title, *problems]))
