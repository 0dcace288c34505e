"""Runs the stages of a step in turn, each in its session."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import Endpoints, PreparedRun
from monitrain.compiler.draft import Draft, Installed
from monitrain.compiler.fusion.shards.stages import Stage
from monitrain.graph import upstream


@dataclasses.dataclass(frozen=True)
class _Part:
    """One stage. The values at hand start as the feeds, and each stage adds its results.

    Attributes:
        fed: The places of the values that it is fed.
        passed_on: Those of the values that a later stage is fed. A variable whose value is still
            held cannot be updated in place.
    """

    endpoints: Endpoints
    in_shards: bool
    fed: list[int]
    passed_on: list[int]


class Staged:
    """Installs the `stages` of `draft`, of which the last gives all the tensors that it fetches."""

    def __init__(
        self,
        draft: Draft,
        stages: Sequence[Stage],
        session: tf.compat.v1.Session,
        side_session: tf.compat.v1.Session | None,
    ) -> None:
        self._side_session = side_session
        draft.fetches = [fetch for s in stages if not s.in_shards for fetch in s.fetches]
        own = draft.install(session)
        self._parts: list[_Part] = []
        at_hand = list(draft.feeds)
        for number, stage in enumerate(stages):
            installed = draft.install_apart(side_session, stage.fetches) if stage.in_shards else own
            places = {tensor: place for place, tensor in enumerate(at_hand)}
            later = dict.fromkeys(t for s in stages[number + 1 :] for t in s.feeds.values())
            kept = [tensor for tensor in at_hand if tensor in later]
            fed = [places[tensor] for tensor in stage.feeds.values()]
            passed_on = [places[tensor] for tensor in kept]
            self._parts.append(_Part(_endpoints(stage, installed), stage.in_shards, fed, passed_on))
            at_hand = kept + [fetch for fetch in stage.fetches if isinstance(fetch, tf.Tensor)]

    def prepare(self, session: tf.compat.v1.Session, options: bytes) -> Callable[..., list[Any]]:
        """What stands for `PreparedRun.run` of the whole step."""
        runs = []
        for part in self._parts:
            owner = self._side_session if part.in_shards else session
            runs.append((PreparedRun(owner, part.endpoints, inline=False, options=options), part))

        def run(values: Sequence[Any], metadata: tf.compat.v1.RunMetadata | None) -> list[Any]:
            found = None if metadata is None else tf.compat.v1.RunMetadata()
            for prepared, part in runs:
                # NumPy would drop the zeros at the end of a string that is not in an array.
                fed = [values[place] for place in part.fed]
                fed = [np.array(v, object) if type(v) is bytes else v for v in fed]
                values = [values[place] for place in part.passed_on]
                values += prepared.run(fed, found)
                if metadata is not None:
                    _merge(found, metadata)
            return list(values)

        return run


def _endpoints(stage: Stage, installed: Installed) -> Endpoints:
    """With only the connections to what this stage has."""
    made = {installed.name(tensor) for op in upstream(stage.fetches) for tensor in op.inputs}
    whole = installed.endpoints(list(stage.feeds), stage.fetches)
    connections = {old: new for old, new in whole.connections.items() if new in made}
    return dataclasses.replace(whole, connections=connections)


def _merge(found: tf.compat.v1.RunMetadata, metadata: tf.compat.v1.RunMetadata) -> None:
    """A trace lists each device once."""
    devices = {stats.device: stats for stats in metadata.step_stats.dev_stats}
    for stats in found.step_stats.dev_stats:
        (devices.get(stats.device) or metadata.step_stats.dev_stats.add()).MergeFrom(stats)
    found.ClearField("step_stats")
    metadata.MergeFrom(found)
