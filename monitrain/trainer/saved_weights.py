"""Opens a run's checkpoints, each in a graph built with the parameters that trained it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from monitrain import checkpoints
from monitrain.config import Config
from monitrain.data import open_source
from monitrain.errors import CheckpointError
from monitrain.model.parameters import parameters
from monitrain.runtime.evaluation import Noise
from monitrain.session.upgrade import upgraded
from monitrain.trainer import record
from monitrain.trainer.building import Builder
from monitrain.trainer.inference import Inference
from monitrain.trainer.program import Program


@dataclasses.dataclass(eq=False)
class SavedWeights:
    """What a Trainer keeps between calls, for as long as its settings stay the same.

    Attributes:
        drawn_seed: For a run whose seed is neither given nor recorded.
        in_training: Whether hooks are at work in the graph given to `use`, so that both must stay.
        has_trained: Whether `params` have been trained with, and so overrule no checkpoint's.
    """

    build: Any
    params: Mapping[str, Any]
    config: Config
    directory: str
    hooks: Sequence[Any]
    session_config: Any
    drawn_seed: int
    in_training: bool = False
    has_trained: bool = False

    def __post_init__(self) -> None:
        self.builder = Builder(self.build, self.params, self.config)
        self.noise = Noise()
        self._program: Program | None = None
        self._built_from: Mapping[str, Any] = {}  # As a record, where it is known.
        self._inference: Inference | None = None

    def seed(self) -> int:
        """The seed to train with."""
        if self.config.seed is not None:
            return self.config.seed
        return int(record.read(self.config).get("seed", self.drawn_seed))

    def use(self, program: Program | None) -> None:
        """Use this graph for the checkpoints that it fits. None has the next call build one."""
        self.close()
        self._program = program
        self._built_from = {"seed": program.seed} if program else {}

    def close(self) -> None:
        if self._inference:
            self._inference.close()
        self._inference = None

    def open(self, which: str | int, data: Any = None, *, or_initial: bool = False) -> Inference:
        """A session on a checkpoint. `data` tells an untrained model its shapes."""
        if not checkpoints.list_checkpoints(self.directory):
            return self._open_initial(data, or_initial)
        checkpoint = checkpoints.find_checkpoint(self.directory, which)
        while True:
            try:
                return self._open(checkpoint, data)
            except CheckpointError:  # It may be damaged, or training may have just deleted it.
                failed, checkpoint = checkpoint, checkpoints.find_intact(self.directory, which)
                if checkpoint.prefix == failed.prefix:
                    raise

    def _open_initial(self, data: Any, allowed: bool) -> Inference:
        if not allowed:
            place = self.config.run_dir or "this Trainer"
            raise CheckpointError(
                f"There is no checkpoint in {place}. Train first, or check run_dir."
            )
        inference = self._session({}, data)
        inference.initialise()
        return inference

    def _open(self, checkpoint: checkpoints.Checkpoint, data: Any) -> Inference:
        identity, inference = checkpoint.identity(), self._inference
        if not inference or inference.closed or inference.loaded != identity:
            inference = self._session(record.of(checkpoint), data)
            inference.load(checkpoint, identity, hook_state=not self.in_training)
        return inference

    def _session(self, trained: Mapping[str, Any], data: Any) -> Inference:
        """A session in a graph that fits the record `trained`."""
        params = self._params_for(trained)
        if not (self._program and (self.in_training or self._fits(trained, params))):
            self.use(self._build(trained, params, data))
            self._built_from = trained
        assert self._program
        if self._inference is None or self._inference.closed:
            hooks = list(upgraded([*self._program.model.hooks, *self.hooks]))
            self._inference = Inference(self._program, hooks, self.config, self.session_config)
        return self._inference

    def _params_for(self, trained: Mapping[str, Any]) -> dict[str, Any]:
        """The Trainer's own, with the checkpoint's value for each that only repeats training's."""
        values, latest = record.recorded_facts(trained), record.read(self.config).get("params", {})
        recorded = {name: values[name] for name in trained.get("params", {}) if name in values}
        params = {}
        if callable(self.build) and _takes_any_keyword(self.build):
            params = {k: v for k, v in recorded.items() if k not in parameters(self.build)}
        for name, value in self.params.items():
            own = record.described(value)
            repeats_training = self.has_trained or latest.get(name) == own
            differs = name in recorded and trained["params"][name] != own
            params[name] = recorded[name] if repeats_training and differs else value
        return params

    def _fits(self, trained: Mapping[str, Any], params: Mapping[str, Any]) -> bool:
        assert self._program
        built = record.described(self._program.params)
        wanted = {**trained.get("params", {}), **record.described(params)}
        same_params = all(built.get(name, value) == value for name, value in wanted.items())
        both = {"seed", "inputs"} & trained.keys() & self._built_from.keys()
        return same_params and all(trained[key] == self._built_from[key] for key in both)

    def _build(self, trained: Mapping[str, Any], params: Mapping[str, Any], data: Any) -> Program:
        is_own = record.described(params) == record.described(self.params)
        builder = self.builder if is_own else Builder(self.build, params, self.config)
        seed = int(trained["seed"]) if "seed" in trained else self.seed()
        with contextlib.ExitStack() as stack:
            facts = record.recorded_facts(trained)
            if not trained and data is not None and not isinstance(data, Iterator):
                config = self.session_config
                source = open_source(data, batch_size=1, role="data", session_config=config)
                facts = stack.enter_context(contextlib.closing(source)).facts()
            built = builder(facts, seed)
        record.require_unrecorded(trained, built.params)
        noise_seed = seed if self.config.seed is None else self.config.seed
        return Program(built.model, built.params, noise_seed, fed=True)


def _takes_any_keyword(build: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(build).parameters.values())
