"""Gives a process its role, and has every process of a job end with the chief's result."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monitrain.cluster import Layout
from monitrain.cluster.peers import Peers
from monitrain.errors import UsageError
from monitrain.result import Result
from monitrain.trainer.following import follow
from monitrain.trainer.role import Role
from monitrain.trainer.roles.asynchronous import Asynchronous
from monitrain.trainer.roles.synchronous import Synchronous

if TYPE_CHECKING:
    from monitrain.trainer import Trainer


def play(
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
            role = (Asynchronous if layout.servers else Synchronous)(peers, trainer.config)
            try:
                result = train(role)
            except Exception as error:
                role.report(error)
                raise
            if layout.is_chief:
                peers.announce(result=dataclasses.asdict(result))
                return result
        return Result(**peers.wait(lambda: peers.verdict.get("result")))
