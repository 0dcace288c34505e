"""Carrying the random key into v1 loops, where it has to change with every iteration.

Frames are read from the edges, because an imported graph has no Python record of its loops.
"""

import tensorflow as tf

from monitrain._tf import rewiring

_ENTERS = ("Enter", "RefEnter")
_EXITS = ("Exit", "RefExit")
_SPACING = 0x369DEA0F31A53F85


def first_iteration(key: tf.Tensor) -> tf.Tensor:
    """A loop's first key. Iterations add 1, so loops under nearby keys start far apart."""
    return key * _SPACING


class Frames:
    """Tells which v1 loop an op is in, by following any one chain of its inputs."""

    def __init__(self) -> None:
        self._known: dict[tf.Operation, tf.Operation | None] = {}

    def enter_of(self, op: tf.Operation | None) -> tf.Operation | None:
        """An Enter op of the frame where the outputs of `op` live, or None outside all loops."""
        path = []
        while op is not None and op not in self._known and op.type not in _ENTERS:
            path.append(op)
            before = [tensor.op for tensor in op.inputs] + op.control_inputs
            if op.type in _EXITS:
                inner = self.enter_of(before[0])
                before = [inner.inputs[0].op] if inner else []
            op = next((other for other in before if "NextIteration" not in other.type), None)
        enter = self._known.get(op, op)
        self._known.update(dict.fromkeys(path, enter))
        return enter


class FrameKeys:
    """The key as each v1 loop frame of one graph sees it."""

    def __init__(self, outermost: tf.Tensor) -> None:
        self.outermost = outermost
        self._keys: dict[bytes, tf.Tensor] = {}
        self._frames = Frames()

    def beside(self, op: tf.Operation) -> tf.Tensor:
        """The key in the frame where the outputs of `op` live."""
        enter = self._frames.enter_of(op)
        if enter is None:
            return self.outermost
        frame = enter.get_attr("frame_name")
        if frame not in self._keys:
            self._keys[frame] = self._add_loop_variable(frame)
        return self._keys[frame]

    def _add_loop_variable(self, frame: bytes) -> tf.Tensor:
        graph = self.outermost.graph
        conditions = (op for op in graph.get_operations() if op.type == "LoopCond")
        condition, sibling = next(
            (op, enter)
            for op in conditions
            if (enter := self._frames.enter_of(op)) and enter.get_attr("frame_name") == frame
        )
        outside = sibling.inputs[0]
        key = self.beside(outside.op)
        with (
            rewiring.unchecked([outside.op, condition, *sibling.control_inputs]),
            tf.name_scope(f"{condition.name}/random_key/"),
        ):
            # Enter the loop only when its other variables do: it may be in an untaken branch.
            with graph.control_dependencies([tf.identity(outside).op, *sibling.control_inputs]):
                start = first_iteration(key)
            enter = tf.raw_ops.Enter(
                data=start,
                frame_name=frame,
                parallel_iterations=sibling.get_attr("parallel_iterations"),
            )
            merged = tf.raw_ops.Merge(inputs=[enter, enter]).output
            last, current = tf.raw_ops.Switch(data=merged, pred=condition.outputs[0])
            tf.raw_ops.Exit(data=last)
            current = tf.identity(current)
            with graph.control_dependencies([current.op]):
                rewiring.set_input(merged.op, 1, tf.raw_ops.NextIteration(data=current + 1))
            return tf.identity(merged)
