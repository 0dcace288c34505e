"""What a process does in a job. This is the role of one that is on its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorflow.compat import v1

from monitrain.cluster.gradients import Gradients, of_step, tapping
from monitrain.cluster.towers import replicate
from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.model.building import Built
from monitrain.runtime.view import RunView
from monitrain.session.creator import Creator
from monitrain.session.savers import restorer
from monitrain.trainer.loop import TrainingSession
from monitrain.trainer.program import Program
from monitrain.trainer.supply import Supply


class Job(NamedTuple):
    """Everything that a session needs to train."""

    program: Program
    supply: Supply
    hooks: list[Any]
    run: RunView
    scaffold: v1.train.Scaffold
    config: Config
    rules: list[Callable[..., str | None]]
    directory: str


class Role:
    """`monitrain.trainer.roles` has the subclasses for the workers of a cluster.

    Args:
        shard: `(index, count)`: which of the workers this is. The first is the chief.
    """

    def __init__(self, shard: tuple[int, int] = (0, 1)) -> None:
        self.shard, self.is_chief = shard, shard[0] == 0

    def seed(self, own: int) -> int:
        """The job's seed, given the one that this process would choose."""
        return own

    def program(self, build: Callable[[], Built], seed: int, fed: bool, config: Config) -> Program:
        if config.devices == 1:
            built = build()
            return Program(built.model, built.params, seed, fed)
        return self._spread(build, seed, fed, config)[0]

    def _spread(
        self, build: Callable[[], Built], seed: int, fed: bool, config: Config
    ) -> tuple[Program, list[Gradients]]:
        """Build with each batch split over the devices, and find the step's gradients."""
        if not fed:
            raise UsageError(
                "All-reduce shares out the data, so it cannot train a graph that reads its own "
                "input. Give the Model inputs, and pass the dataset to train()."
            )
        with tapping() as tapped:
            built = build()
        model, gradients = built.model, of_step(built.model, tapped)
        if config.devices > 1:
            model = replicate(model, gradients, config.devices)
        return Program(model, built.params, seed, fed), gradients

    def train(self, job: Job, session_config: v1.ConfigProto) -> None:
        program, supply, hooks, run, scaffold, config, rules, directory = job
        creator = Creator(
            run, scaffold, restorer(directory, hooks, scaffold), config=session_config
        )
        with TrainingSession(program, supply, hooks, run, creator, config, rules) as session:
            session.train()
