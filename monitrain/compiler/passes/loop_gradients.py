"""The gradient of the weights that a v1 loop multiplies by, as one product after the loop."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.step import Shapes
from monitrain.graph import Frames

LEAST_WEIGHTS = 100_000
MOST_ROWS = 64  # With more, each iteration's product is efficient as it is.


class LoopGradients(Pass):
    """Each iteration makes a matrix as large as the weights from a few rows, and adds it to a sum.

    The loop now only lists the rows. Its length and the batch's size may vary.
    """

    name = "weight gradients after their loop"
    op_types = ("Exit",)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        if (op.outputs[0].shape.num_elements() or 0) < LEAST_WEIGHTS or not (found := _parts(op)):
            return False
        enter, product, _ = found
        is_outermost = Frames().enter_of(enter.inputs[0].op) is None
        return is_outermost and costs.sizes(product.inputs[0], shapes)[0] <= MOST_ROWS

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            if found := _parts(op):
                enter, product, gates = found
                widths = op.outputs[0].shape.as_list()
                with tf.name_scope(f"{product.name}/"), tf.device(product.device):
                    # The left matrix may be a variable's memory, which changes after the loop.
                    pair = tf.raw_ops.DeepCopy(x=product.inputs[0]), tf.identity(product.inputs[1])
                    rows = [
                        _all_rows(matrix, width, enter, op.inputs[0].op.inputs[1], gates)
                        for matrix, width in zip(pair, widths, strict=True)
                    ]
                    total = enter.inputs[0] + tf.matmul(*rows, transpose_a=True)
                    rewiring.move_waiters(product, tf.group(pair))
                draft.replace(op, [total])


def _parts(exit_op: tf.Operation) -> tuple[tf.Operation, tf.Operation, list[tf.Operation]] | None:
    """For a loop variable that only adds up `transpose(a) @ b`, its Enter and that product.

    Also the ops that the sum waits for, so that the weights do not change while they are read.
    """
    switch = exit_op.inputs[0].op
    if switch.type != "Switch" or (merge := switch.inputs[0].op).type != "Merge":
        return None
    enter, back = (tensor.op for tensor in merge.inputs)
    if (enter.type, back.type) != ("Enter", "NextIteration"):
        return None
    add = back.inputs[0].op
    if add.type not in ("Add", "AddV2") or add.inputs[0] is not switch.outputs[1]:
        return None
    term, gates = add.inputs[1], []
    while term.op.type == "Identity":
        gates += term.op.control_inputs
        term = term.op.inputs[0]
    product = term.op
    is_gradient = (
        product.type == "MatMul"
        and (product.get_attr("transpose_a"), product.get_attr("transpose_b")) == (True, False)
        and term.dtype == tf.float32
        and term.shape.is_fully_defined()
        and term.shape == exit_op.outputs[0].shape
        and not any(op.control_inputs for op in (exit_op, back, add, product))
    )
    return (enter, product, gates) if is_gradient else None


def _all_rows(
    matrix: tf.Tensor,
    width: int,
    sibling: tf.Operation,
    goes_on: tf.Tensor,
    gates: list[tf.Operation],
) -> tf.Tensor:
    """What `matrix` was in each iteration of the loop that `sibling` enters, stacked."""
    # The loop may be in a branch that is not taken, and it may run no iteration.
    with tf.control_dependencies([tf.identity(sibling.inputs[0]), *sibling.control_inputs]):
        empty = tf.raw_ops.EmptyTensorList(
            element_shape=[-1, width], max_num_elements=-1, element_dtype=tf.float32
        )
        start = tf.raw_ops.TensorListPushBack(input_handle=empty, tensor=tf.zeros([0, width]))
    settings = {name: sibling.get_attr(name) for name in ("frame_name", "parallel_iterations")}
    enter = tf.raw_ops.Enter(data=start, **settings)
    merged = tf.raw_ops.Merge(inputs=[enter, enter]).output
    last, current = tf.raw_ops.Switch(data=merged, pred=goes_on)
    with tf.control_dependencies(gates):
        longer = tf.raw_ops.TensorListPushBack(input_handle=current, tensor=matrix)
    rewiring.set_input(merged.op, 1, tf.raw_ops.NextIteration(data=longer))
    rows = tf.raw_ops.TensorListConcat(
        input_handle=tf.raw_ops.Exit(data=last),
        element_dtype=tf.float32,
        element_shape=[None, width],
    )
    return rows.tensor
