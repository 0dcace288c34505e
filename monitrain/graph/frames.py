"""The frames of v1 loops, read from the edges, as an imported graph has no other record."""

from collections.abc import Collection, Iterable

import tensorflow as tf

from monitrain.graph.ops import BACK_EDGES, ENTERS, EXITS
from monitrain.graph.walks import Fetch, downstream, predecessors


class Frames:
    """Tells which v1 loop an op is in, by following any one chain of its inputs."""

    def __init__(self) -> None:
        self._known: dict[tf.Operation, tf.Operation | None] = {}

    def enter_of(self, op: tf.Operation | None) -> tf.Operation | None:
        """An Enter op of the frame where the outputs of `op` live, or None outside all loops."""
        path = []
        while op is not None and op not in self._known and op.type not in ENTERS:
            path.append(op)
            before = predecessors(op)
            if op.type in EXITS:
                inner = self.enter_of(before[0])
                before = [inner.inputs[0].op] if inner else []
            op = next((other for other in before if other.type not in BACK_EDGES), None)
        enter = self._known.get(op, op)
        self._known.update(dict.fromkeys(path, enter))
        return enter

    def name_of(self, op: tf.Operation) -> bytes | None:
        """The name of the frame where the outputs of `op` live."""
        enter = self.enter_of(op)
        return None if enter is None else enter.get_attr("frame_name")


def affected_by(
    roots: Iterable[Fetch], within: Collection[tf.Operation], feeds: Collection[tf.Tensor] = ()
) -> list[tf.Operation]:
    """What has to be copied if `roots` change: all that follows them, and v1 loops only whole."""
    entries: dict[bytes | None, list[tf.Operation]] = {}
    for op in within:
        if op.type in ENTERS:
            entries.setdefault(op.get_attr("frame_name"), []).append(op)
    frames, rest = Frames(), set(within)
    while reached := downstream(roots, rest, feeds=feeds):
        rest -= reached.keys()
        touched = {frames.name_of(op) for op in reached} if entries else ()
        roots = [enter for frame in touched for enter in entries.pop(frame, ())]
    return [op for op in within if op not in rest]
