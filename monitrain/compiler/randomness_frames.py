"""Carries the random key into v1 loops, where it has to change with every iteration."""

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.graph import Frames

_SPACING = 0x369DEA0F31A53F85


def first_iteration(key: tf.Tensor) -> tf.Tensor:
    """A loop's first key. Iterations add 1, so loops under nearby keys start far apart."""
    return key * _SPACING


class FrameKeys:
    """The key as each v1 loop frame of one graph sees it."""

    def __init__(self, outermost: tf.Tensor) -> None:
        self.outermost = outermost
        self._keys: dict[bytes, tf.Tensor] = {}
        self._frames = Frames()

    def beside(self, op: tf.Operation) -> tf.Tensor:
        """The key in the frame where the outputs of `op` live."""
        frame = self._frames.name_of(op)
        if frame is None:
            return self.outermost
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
