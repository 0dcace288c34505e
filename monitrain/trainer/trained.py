"""The model as it was trained, perhaps by another process, with the weights of a checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from monitrain import checkpoints
from monitrain.config import Config
from monitrain.data import open_source
from monitrain.errors import CheckpointError
from monitrain.model.building import Built
from monitrain.session.upgrade import upgraded
from monitrain.trainer import record
from monitrain.trainer.inference import Inference
from monitrain.trainer.program import Program


@dataclasses.dataclass(eq=False)
class Trained:
    """What a Trainer keeps between calls, for as long as its settings stay the same.

    Attributes:
        make: Builds the model from facts and a seed.
        program: The graph, once it has been built.
        in_training: Whether hooks are at work in a session, and so must be left alone.
    """

    config: Config
    directory: str
    hooks: Sequence[Any]
    session_config: Any
    make: Callable[[Mapping[str, Any], int], Built]
    seed: Callable[[], int]
    program: Program | None = None
    in_training: bool = False
    _inference: Inference | None = None

    def close(self) -> None:
        if self._inference:
            self._inference.close()

    def weights(self, which: str | int, data: Any = None, *, or_initial: bool = False) -> Inference:
        """A session on a checkpoint. `data` tells an untrained model its shapes."""
        directory = self.directory
        saved = tf.io.gfile.isdir(directory) and checkpoints.list_checkpoints(directory)
        if not (saved or or_initial):
            place = self.config.run_dir or "this Trainer"
            raise CheckpointError(
                f"There is no checkpoint in {place}. Train first, or check run_dir."
            )
        program = self.program = self.program or self._rebuild(data)
        if self._inference is None or self._inference.closed:
            hooks = list(upgraded([*program.model.hooks, *self.hooks]))
            self._inference = Inference(program, hooks, self.config, self.session_config)
        if saved:
            self._inference.load(directory, which, hook_state=not self.in_training)
        else:
            self._inference.initialise()
        return self._inference

    def _rebuild(self, data: Any) -> Program:
        recorded, seed = record.read(self.config), self.seed()
        with contextlib.ExitStack() as stack:
            facts = record.recorded_facts(recorded)
            if not recorded and data is not None and not isinstance(data, Iterator):
                source = open_source(data, batch_size=1, role="data")
                facts = stack.enter_context(contextlib.closing(source)).facts()
            built = self.make(facts, seed)
        record.require_unrecorded(recorded, built.params)
        return Program(built.model, built.params, seed, fed=True)
