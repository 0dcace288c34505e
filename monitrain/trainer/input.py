"""The training data as a step sees it. Being a hook puts its position in every checkpoint."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.config import Config
from monitrain.data import RanOut, Source
from monitrain.hooks import StopAtStepHook
from monitrain.hooks.base import BuiltinHook
from monitrain.runtime.evaluation import required_inputs
from monitrain.runtime.forensics import failed_op
from monitrain.trainer.program import Program

logger = logging.getLogger("monitrain")

Feeds = dict[Any, Any]


class TrainingInput(BuiltinHook):
    """The feeds for each run of each step.

    Attributes:
        draws: How many runs were made, which is what random ops are keyed on.
        batches_per_step: How many of a step's runs take a new batch.
        end_reason: "epochs" or "end_of_data", once there is too little left for a step.
        columns: The inputs that the data has values for, in the steps that blocks run.
        workers: How many processes take steps, each of which moves the global step.
    """

    state_key = "Supply"

    def __init__(self, program: Program, source: Source, config: Config) -> None:
        self.source = source
        self.draws, self.workers = 0, 1
        self.batches_per_step = sum(program.reads_batch)
        self.end_reason: str | None = None
        self.columns: Collection[Any] = ()
        self._program, self._config = program, config
        first = next(iter((source.arrays or {}).values()), ())
        self._rows = first.shape[0] if hasattr(first, "shape") else len(first)
        self._regular = None if any(program.only_gathers) else self._share_out(math.inf)
        self._next: list[Feeds | None] | None = None
        self._next_count = 0
        self._last_whole_step: Mapping[str, Any] | None = None
        self._resumed = False

    def begin(self) -> None:
        program, inputs = self._program, self._program.model.inputs
        required = required_inputs(inputs, self._fetches, (), program.checker)
        self.source.bind(inputs, required=required)
        self.runtime.final_step = lambda: self.final_step(self.run.step, self.source.consumed)

    def watch_graph(self) -> None:
        """Call it when every hook has added its ops, so that their iterators are saved too."""
        self.source.attach(self._program.graph, self._fetches, self._program.feeds)

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        if not self._resumed:
            self.draws = max(0, self.run.step) * len(self._program.runs)
        self.end_reason = self._next = None
        self.source.start(session)
        self.runtime.defer(self._restore_iterators)  # A hook may yet run their initialisers.

    def inexact(self) -> list[str]:
        return [*filter(None, [self.source.inexact]), *self._program.inexact]

    def final_step(self, step: int, consumed: int) -> int | None:
        """Where training will stop, if that is known, for a run that is at this point."""
        ends = [hook.aim(step) for hook in self.runtime.find(StopAtStepHook)]
        if self.source.total_batches is not None and self._program.counter.adds_one:
            left, count = max(0, self.source.total_batches - consumed), self._config.accumulate
            epochs, rest = divmod(left, per_epoch := self._batches_in(1) or left + 1)
            updates = epochs * math.ceil(per_epoch / count) + math.ceil(rest / count)
            ends.append(step + updates // math.ceil(self.batches_per_step / count) * self.workers)
        return min(ends, default=None)

    def next_feeds(self) -> list[Feeds | None] | None:
        """The feeds for each run of the next step, or None once `end_reason` is set.

        A run that only gathers gradients gets None, and is left out, if batches have run short.
        """
        if self._next is None and self.end_reason is None:
            order, count = self._regular or self._share_out(math.inf)
            batches = self.source.peek(count)
            if len(batches) < count:
                order, count = self._share_out(len(batches))
            if len(batches) < count:
                self._end(len(batches))
                return None
            inputs = self._program.model.inputs
            keyed = [{inputs[name]: value for name, value in each.items()} for each in batches]
            self._next_count = count
            self._next = [
                None if batch is None else self.with_extras(keyed[batch], run)
                for run, batch in enumerate(order)
            ]
        return self._next

    def with_extras(self, feeds: Mapping[Any, Any], run: int = 0) -> Feeds:
        return {**feeds, **self._program.flags, **self._program.draw(self.draws + run)}

    def take_columns_from(self, feeds: Feeds) -> None:
        """Have `fill` write the inputs that `feeds`, those of the planned step, has values for."""
        self.columns = feeds.keys() & set(self._program.model.inputs.values())

    def fill(self, buffers: Mapping[tf.Tensor, np.ndarray], steps: int) -> int:
        """Write the feeds of up to `steps` steps to the rows of `buffers`; return for how many."""
        program, per_step = self._program, self.batches_per_step
        inputs = program.model.inputs.items()
        columns = {name: buffers[key] for name, key in inputs if key in self.columns}
        steps = self.source.fill(columns, steps * per_step) // per_step
        if program.key is not None:
            buffers[program.key][: steps * per_step] = program.keys(self.draws, steps * per_step)
        return steps

    def advance(self, steps: int) -> None:
        self.source.advance(steps * (self.batches_per_step if self._regular else self._next_count))
        self.draws, self._next = self.draws + steps * len(self._program.reads_batch), None

    def ran_out(self, error: tf.errors.OutOfRangeError) -> bool:
        """Take `error` as the end of an epoch, if it comes from the graph's own input."""
        outcome = self.source.ran_out(failed_op(error, self._program.ops) or error.op)
        if outcome is RanOut.NOT_INPUT:
            return False
        self._next = None
        self.runtime.state.note_change()
        if outcome is RanOut.END:
            self._set_end_reason(could_repeat=self.source.finished_epochs)
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"data": self._last_whole_step or self.source.state_dict(), "draws": self.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resumed, self.draws = True, state["draws"]
        self._last_whole_step = self._next = None
        # The first release kept no count of the batches that a graph had read for itself.
        self.source.load_state_dict({"consumed": self.draws} | state["data"])

    @property
    def _fetches(self) -> tuple[Any, ...]:
        return self._program.checker.flatten(self._program.runs)

    def _share_out(self, available: float) -> tuple[list[int | None], int]:
        """Which batch each run gets, and how many that takes.

        Accumulated batches stop at the end of an epoch of arrays, as one large batch would.
        """
        order: list[int | None] = []
        taken, left = 0, self._batches_in(1 - self.source.epoch % 1) or math.inf
        for reads, gathers in zip(
            self._program.reads_batch, self._program.only_gathers, strict=True
        ):
            if reads and gathers and min(left, available - taken) <= 1:
                order.append(None)
                continue
            if reads:
                taken, left = taken + 1, left - 1 or self._batches_in(1)
            order.append(max(0, taken - 1))  # Or the latest again, for the loss and the hooks.
        return order, taken

    def _batches_in(self, epochs: float) -> int:
        """Of arrays. For other data it is 0."""
        return math.ceil(round(epochs * self._rows) / self._config.batch_size)

    def _restore_iterators(self) -> None:
        self.source.restore_iterators()
        for reason in self.inexact() if self.run.directory else ():
            logger.warning("A resume will not be exact: %s.", reason.rstrip("."))

    def _end(self, batches_left: int) -> None:
        if batches_left:  # Too few for a step. Only going past them tells an error from the end.
            self._last_whole_step = self.source.state_dict()
            self.source.advance(batches_left)
            self.source.peek(1)
        self._set_end_reason(self.source.rewindable or self.source.finished_epochs)

    def _set_end_reason(self, could_repeat: bool) -> None:
        config = self._config
        by_epochs = could_repeat and config.epochs is not None
        self.end_reason = "epochs" if by_epochs else "end_of_data"
        if not by_epochs and config.last_step is not None and not self.runtime.state.stop_reason:
            logger.warning(
                "The data ended at step %d, before last_step=%d. Set epochs, or make it repeat.",
                *(self.run.step, config.last_step),
            )
