"""The gradient of a slice without steps, as padding, which copies whole rows at a time."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.shapes import completed, known_sizes, shape_of
from monitrain.compiler.step import Shapes


class SlicePadding(Pass):
    name = "slice gradients as padding"
    op_types = ("StridedSliceGrad",)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        shape, _, _, steps, gradient = op.inputs
        known_steps = tf.get_static_value(steps)
        return (
            known_steps is not None
            and steps not in shapes
            and set(known_steps) == {1}
            and shape.dtype == tf.int32
            and gradient.dtype == tf.float32
            and not (op.get_attr("new_axis_mask") or op.get_attr("shrink_axis_mask"))
            and 0 < (gradient.shape.rank or 0) <= 6
            and costs.elements([gradient], shapes) >= 30_000
        )

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            shape, begin, _, steps, gradient = op.inputs
            rank, written = gradient.shape.rank, steps.shape.num_elements()
            ellipsis = op.get_attr("ellipsis_mask")
            with draft.beside(op):
                whole = completed(known_sizes(op.outputs[0], rank), shape)
                starts = [0] * rank
                for place in range(written):
                    if (op.get_attr("begin_mask") | ellipsis) >> place & 1:
                        continue
                    axis = place + rank - written if 0 < ellipsis < 1 << place else place
                    start = tf.where(begin[place] < 0, begin[place] + whole[axis], begin[place])
                    starts[axis] = tf.clip_by_value(start, 0, whole[axis])
                sizes = zip(starts, shape_of(gradient), whole, strict=True)
                result = tf.pad(gradient, [(a, size - part - a) for a, part, size in sizes])
            draft.replace(op, [result])
