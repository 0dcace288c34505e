"""Gives a process of a cluster its role, and has every process end with the chief's result."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monitrain.cluster import Layout
from monitrain.cluster.peers import Peers
from monitrain.cluster.roles import Role
from monitrain.cluster.roles.all_reduce import AllReduceWorker
from monitrain.cluster.roles.asynchronous import AsyncChief, AsyncFollower
from monitrain.errors import UsageError
from monitrain.result import Result
from monitrain.trainer.following import follow

if TYPE_CHECKING:
    from monitrain.trainer import Trainer


def run_task(
    layout: Layout, trainer: "Trainer", train: Callable[[Role], Result], eval_data: Any
) -> Result:
    if not trainer.config.run_dir:
        raise UsageError(
            "A cluster needs a run_dir: give every task the same one, on storage that they share."
        )
    if layout.me not in layout.tasks and eval_data is None:
        raise UsageError("TF_CONFIG makes this task the evaluator, so train() needs eval_data.")
    peers = Peers(layout)
    with contextlib.ExitStack() as stack:
        stack.callback(peers.leave)
        if layout.me not in layout.tasks:
            return follow(trainer, eval_data, check=peers.check)
        if layout.me in layout.trainers:
            asynchronous = AsyncChief if layout.is_chief else AsyncFollower
            role = (asynchronous if layout.servers else AllReduceWorker)(peers, trainer.config)
            try:
                result = train(role)
            except Exception as error:
                role.report(error)
                raise
            if layout.is_chief:
                peers.announce(result=dataclasses.asdict(result))
                return result
        return Result(**peers.wait(lambda: peers.verdict.get("result")))
