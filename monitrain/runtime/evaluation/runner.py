"""`BatchRunner`: runs the same fetches over many batches, and leaves the session as it was."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.compiler.isolation import isolate
from monitrain.data import batch_length
from monitrain.errors import UsageError
from monitrain.feeds import Request
from monitrain.graph import Fetch, state_written, upstream
from monitrain.graph.averages import with_averages
from monitrain.runtime.evaluation.batches import Batches
from monitrain.runtime.evaluation.graph_input import GraphInput
from monitrain.runtime.evaluation.setup import Feeds, Setup
from monitrain.runtime.evaluation.snapshots import Snapshots, can_copy
from monitrain.runtime.state import RunState
from monitrain.runtime.stepper import Stepper


def fed_tensors(keys: Iterable[Any], setup: Setup) -> list[tf.Tensor]:
    return [tensor for key in keys for tensor in setup.checker.resolve(key)]


class BatchRunner:
    """For batches that feed the same tensors as `sample`. Make it while the graph is open.

    Attributes:
        ops: What each batch runs.
        input: What they read inside the graph.
        written: The variables and tables that they change.
    """

    def __init__(self, fetches: Sequence[Any], sample: Feeds, setup: Setup) -> None:
        self._setup, self._count = setup, len(fetches)
        fed = fed_tensors([*sample, *setup.feeds(0)], setup)
        self._fetches = self._private_copies([*fetches, *setup.carried.values()], fed)
        flat = setup.checker.flatten(self._fetches)
        self.ops = upstream(flat, fed)
        self.input = GraphInput(flat, fed, setup)
        written = sorted(state_written(self.ops), key=lambda op: op.name)
        self.written = list(filter(can_copy, written))
        if setup.during_training:
            self._refuse_to_disturb([op for op in written if not can_copy(op)], bool(sample))
        self._example_axis = _example_axis(sample, setup)
        self._snapshots = Snapshots(self.written)
        self._stepper: tuple[v1.Session, Stepper] | None = None

    def problems(self, batch: Feeds) -> Exception | None:
        """What would keep this batch from running."""
        return self._setup.checker.problems(self._requests(batch, self._setup.feeds(0)))

    def count_examples(self, batch: Feeds) -> int:
        key, axis = self._example_axis
        return np.shape(batch[key])[axis] if key in batch else batch_length(batch)

    def stepper(self, session: v1.Session) -> Stepper:
        if self._stepper is None or self._stepper[0] is not session:
            self._stepper = session, Stepper(session, self._setup.checker, RunState())
        return self._stepper[1]

    @contextlib.contextmanager
    def running(self, session: v1.Session, batches: Batches) -> Iterator[None]:
        """Call `results` inside it. It starts the graph's input, and puts `written` back."""
        with contextlib.ExitStack() as stack:
            if self.input.readers:
                stack.enter_context(self.input.reading(session, batches.limit))
            if self.input.uses_queues and not self._setup.during_training:
                stack.enter_context(_queue_runners(session))
            stack.enter_context(self._snapshots.restoring(session))
            yield

    def results(
        self, session: v1.Session, batches: Batches, feeds: Callable[[int], Feeds]
    ) -> Iterator[tuple[Feeds, list[Any]]]:
        """Each batch with its results, until the batches or the graph's own input run out.

        Args:
            feeds: Gives what the nth batch is fed besides its data.
        """
        setup, stepper = self._setup, self.stepper(session)
        state: Feeds = {}
        for index, batch in enumerate(batches.all):
            extra = {**feeds(index), **self._fitted(state, batch)} if state else feeds(index)
            prepared = setup.checker.prepare(self._requests(batch, extra), None)
            try:
                (results,) = stepper.run_alone(prepared)
            except tf.errors.OutOfRangeError as error:
                if error.op not in self.input.readers:
                    raise
                if index:
                    return
                raise UsageError(f"The graph's input {error.op.name} is empty.") from None
            if setup.carried:
                state = dict(zip(setup.carried, results[self._count :], strict=True))
            yield batch, results[: self._count]
            if not (batch or self.input.readers or batches.limit):
                return  # With no input at all, there is nothing to run out.

    def _requests(self, batch: Feeds, extra: Feeds) -> list[Request]:
        return [Request(self._setup.owner, self._fetches, batch, extra)]

    def _fitted(self, state: Feeds, batch: Feeds) -> Feeds:
        """The carried state, less the rows that a short last batch lacks."""
        rows = self.count_examples(batch) if batch else None
        return {
            tensor: value[:rows] if tensor.shape.rank and not tensor.shape.as_list()[0] else value
            for tensor, value in state.items()
        }

    def _private_copies(self, fetches: list[Any], fed: list[tf.Tensor]) -> list[Any]:
        """`fetches`, with random kernels of their own, and on the averaged weights if asked."""
        flat: Sequence[Fetch] = self._setup.checker.flatten(fetches)
        copies = isolate(with_averages(flat, fed) if self._setup.averages else flat, fed)
        by_id = dict(zip(map(id, flat), copies, strict=True))

        def copied(part: Any) -> Any:
            found = self._setup.checker.flatten(part)
            return by_id.get(id(found[0]), part) if len(found) == 1 else part

        return tf.nest.map_structure(copied, fetches, expand_composites=True)

    def _refuse_to_disturb(self, changed: list[tf.Operation], has_data: bool) -> None:
        setup, readers = self._setup, self.input.readers
        shared = [op for op in changed if op in setup.training_state]
        # In the user's own loop any run may be training, so only data=None claims a reader.
        if readers and has_data and setup.runtime.user_loop:
            shared += state_written(readers)
        if not shared:
            return
        owner = setup.owner[0].upper() + setup.owner[1:]
        if reader := next((op for op in readers if shared[0] in state_written([op])), None):
            raise UsageError(
                f"{owner} would use up training batches through {reader.name}. Feed that op's "
                "outputs from the data, or compute the metrics from an iterator of their own."
            )
        raise UsageError(
            f"{owner} would change {shared[0].name} ({shared[0].type}), which training uses and "
            "which cannot be put back. Give it metrics that do not depend on that change."
        )


def _example_axis(sample: Feeds, setup: Setup) -> tuple[Any, int]:
    """The key and the axis that count a batch's examples: an open one, first or not."""
    tensors = {key: setup.checker.resolve(key) for key in sample}
    shapes = {
        k: t[0].shape.as_list() for k, t in tensors.items() if len(t) == 1 and t[0].shape.rank
    }
    open_ = [key for key, shape in shapes.items() if None in shape]
    key = min(open_, key=lambda key: shapes[key].count(None), default=None)
    return key, 0 if key is None else shapes[key].index(None)


@contextlib.contextmanager
def _queue_runners(session: v1.Session) -> Iterator[None]:
    coord = v1.train.Coordinator()
    with session.graph.as_default():
        v1.train.start_queue_runners(session, coord)
    try:
        yield
    finally:
        coord.request_stop()
        coord.join()
