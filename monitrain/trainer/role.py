"""What a process does in a job. This is the role of one that is on its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorflow.compat import v1

from monitrain.config import Config
from monitrain.hooks.core.view import RunView
from monitrain.model.building import Built
from monitrain.session.creator import Creator
from monitrain.session.upgrade import restorer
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
        built = build()
        return Program(built.model, built.params, seed, fed)

    def train(self, job: Job, session_config: v1.ConfigProto) -> None:
        program, supply, hooks, run, scaffold, config, rules, directory = job
        creator = Creator(
            run, scaffold, restorer(directory, hooks, scaffold), config=session_config
        )
        with TrainingSession(program, supply, hooks, run, creator, config, rules) as session:
            session.train()
