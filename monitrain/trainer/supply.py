"""The training data as a step sees it. Being a hook puts its position in every checkpoint."""

import logging
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from monitrain.config import Config
from monitrain.data import GraphInput, Source
from monitrain.errors import UsageError
from monitrain.hooks import Hook, StopAtStepHook
from monitrain.hooks.evaluation import required_inputs
from monitrain.session.forensics import failed_op
from monitrain.trainer.program import Program

logger = logging.getLogger("monitrain")


class Supply(Hook):
    """Feeds for each run, from `source`, or from none where the graph reads its own input.

    Attributes:
        draws: How many runs were made, which is what random ops are keyed on.
        stepped: Whether this start has taken a step.
        pace: How far the global step moves for each step taken here, as others take steps too.
    """

    def __init__(self, program: Program, source: Source | None, config: Config) -> None:
        self.source = source
        self.draws, self.pace = 0, 1
        self._program, self._config = program, config
        self._position: Mapping[str, Any] | None = None  # Set while the data's own is not right.
        self._resumed = self.stepped = False

    def begin(self) -> None:
        program, inputs = self._program, self._program.model.inputs
        fetches = program.checker.flatten(program.runs)
        self._graph_input = GraphInput(fetches, program.feeds)
        if self.source is not None:
            required = required_inputs(inputs, fetches, (), program.checker)
            self.source.bind(list(inputs), required=required)

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        if not self._resumed:
            self.draws = self.run.step * len(self._program.runs)
        if self.source is None:
            self._graph_input.start(session, self._position, epochs=self._epochs)
            self._position, self._epoch_began = None, -1
            if self._graph_input.finished_epochs:
                self._stop(could_repeat=True)
        else:
            self._graph_input.start(session, None, epochs=None)
        if self.run.directory:
            for reason in self.inexact():
                logger.warning("A resume will not be exact: %s.", reason.rstrip("."))

    def inexact(self) -> list[str]:
        data = self._graph_input if self.source is None else self.source
        return [*filter(None, [data.inexact]), *self._program.inexact]

    @property
    def epoch(self) -> float:
        return (self._graph_input if self.source is None else self.source).epoch

    @property
    def final_step(self) -> int | None:
        """Where training will stop, if that is known."""
        ends = [hook.last_step for hook in self.run.find(StopAtStepHook)]
        source = self.source
        if source is not None and source.total_batches is not None and self._program.unit_steps:
            left = max(0, source.total_batches - source.consumed)
            ends.append(self.run.step + left // len(self._program.runs) * self.pace)
        return min((end for end in ends if end is not None), default=None)

    def next_feeds(self) -> list[dict[Any, Any]] | None:
        """The feeds for each run of the next step. At the end of the data, stops the run."""
        count = len(self._program.runs)
        if self.source is None:
            return [self.with_extras({}, run) for run in range(count)]
        batches = self.source.peek(count)
        if len(batches) == count:
            inputs = self._program.model.inputs
            keyed = ({inputs[name]: value for name, value in batch.items()} for batch in batches)
            return [self.with_extras(feeds, run) for run, feeds in enumerate(keyed)]
        if batches:  # Too few for a step. Only going past them tells an error from the end.
            self._position = self.source.state_dict()
            self.source.advance(len(batches))
            self.source.peek(1)
        self._stop(self.source.rewindable or self.source.finished_epochs)
        return None

    def with_extras(self, feeds: Mapping[Any, Any], run: int = 0) -> dict[Any, Any]:
        return {**feeds, **self._program.flags, **self._program.draw(self.draws + run)}

    def consume(self, steps: int) -> None:
        runs = steps * len(self._program.runs)
        self.draws, self.stepped = self.draws + runs, True
        if self.source is not None:
            self.source.advance(runs)

    def ran_out(self, error: tf.errors.OutOfRangeError) -> bool:
        """Take `error` as the end of an epoch, if it comes from the graph's own input."""
        reader = failed_op(error, self._program.ops)
        if reader is None or reader not in self._graph_input.readers:
            return False
        if self.draws == 0:
            raise UsageError(f"The graph's input {reader.name} is empty.") from error
        if self.source is not None or self.draws == self._epoch_began:
            self._stop(could_repeat=False)
        elif not self._graph_input.next_epoch(self.run.session):
            self._stop(self._graph_input.finished_epochs)
        self._epoch_began = self.draws
        self.run.revision += 1
        return True

    def state_dict(self) -> dict[str, Any]:
        source = self.source
        position = self._position or (
            self._graph_input.state_dict(self.run.session)
            if source is None
            else source.state_dict()
        )
        return {"data": position, "draws": self.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resumed, self.draws = True, state["draws"]
        if self.source is None:
            self._position = state["data"]
        else:
            self.source.load_state_dict(state["data"])

    @property
    def _epochs(self) -> int:
        return 1 if self._config.epochs is None else self._config.epochs

    def _stop(self, could_repeat: bool) -> None:
        config = self._config
        by_epochs = could_repeat and config.epochs is not None
        if not by_epochs and config.last_step is not None and self.run.stop_reason is None:
            logger.warning(
                "The data ended at step %d, before last_step=%d. Set epochs, or make it repeat.",
                *(self.run.step, config.last_step),
            )
        self.run.request_stop("epochs" if by_epochs else "end_of_data")
