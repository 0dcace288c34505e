"""Uses of every op that may run under XLA, on the values where kernels tend to differ."""

import copy
import itertools

import numpy as np
import tensorflow.compat.v1 as tf

raw = tf.raw_ops

FLOATS = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 3, 6, -6, 49, 0.1, 0.3, 1e-30, -1e-30]
FLOATS += [100, -100, 1e30, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -2, 3, 6, -6, 7, -7, 49, 2**31 - 1]

UNARY = """
    Neg Abs Sign Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Sin Cos Erfc Floor Ceil Round
    IsFinite IsNan IsInf Relu Relu6 LeakyRelu Elu Selu Softplus Sigmoid Tanh ZerosLike OnesLike
    Identity PreventGradient Snapshot StopGradient Shape Size Rank Atan Softsign
""".split()  # noqa: SIM905
ARITHMETIC = """
    Add AddV2 Sub Mul SquaredDifference Maximum Minimum
    Equal NotEqual Less LessEqual Greater GreaterEqual
""".split()  # noqa: SIM905
DIVISIONS = ["Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"]
GRADIENTS = """
    SqrtGrad RsqrtGrad ReciprocalGrad ReluGrad Relu6Grad LeakyReluGrad EluGrad
    SoftplusGrad SigmoidGrad TanhGrad SoftsignGrad
""".split()  # noqa: SIM905
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min"]


class Inputs:
    """Makes placeholders and variables, so that XLA cannot fold what is done to them."""

    def __init__(self):
        self.feeds = {}

    def __call__(self, value, dtype=None):
        value = np.asarray(value, dtype)
        tensor = tf.placeholder(value.dtype, value.shape)
        self.feeds[tensor] = value
        return tensor

    def pairs(self, values, dtype):
        """Every pair of `values`, as two vectors."""
        return [
            self(column, dtype) for column in zip(*itertools.product(values, repeat=2), strict=True)
        ]


def apply(kind, *inputs):
    names = getattr(raw, kind).__wrapped__.__code__.co_varnames
    return getattr(raw, kind)(**dict(zip(names, inputs, strict=False)))


def on_floats(fed, dtype):
    a, b = fed.pairs(FLOATS, dtype)
    x = fed(FLOATS * 2, dtype)
    rows = tf.stack([a, b], 1)
    yield from (apply(kind, x) for kind in UNARY)
    binary = [*ARITHMETIC, *GRADIENTS, "MulNoNan", "DivNoNan", "Pow", "Div", "RealDiv"]
    binary += ["Xlogy", "Xdivy"]
    binary += ["FloorMod", "Mod", "TruncateMod", *["FloorDiv"] * (dtype == np.float32)]
    yield raw.Erf(x=x if dtype == np.float32 else fed(FLOATS[:-3]))
    yield from (apply(kind, a, b) for kind in binary)
    yield from (apply(kind, rows, 1) for kind in REDUCTIONS)
    yield from (apply(kind, tf.tile(rows, [1, 16]), 1) for kind in ("Max", "Min"))
    yield from (raw.Pow(x=x, y=tf.constant(power, dtype)) for power in (2, 3, 0.5, -1, 0))
    yield from (apply(kind, x, tf.zeros([], dtype)) for kind in ("Mul", "Maximum", "Minimum"))
    yield apply("SeluGrad", *fed.pairs(FLOATS[:-1], dtype))
    yield raw.LeakyRelu(features=x, alpha=1.5)
    yield tf.add_n([a, b, a])
    yield from (tf.cumsum(rows, 1), tf.cumsum(rows, 1, exclusive=True, reverse=True))
    yield tf.check_numerics(fed(FLOATS[:-3], dtype), "")
    yield raw.LogSoftmax(logits=rows)
    yield raw.Softmax(logits=tf.stack(fed.pairs([*FLOATS[:-3], -np.inf], dtype), 1))
    finite = tf.stack(fed.pairs(FLOATS[1:-3], dtype), 1)
    labels = tf.tile(tf.constant([[0, 1], [0.3, 0.7], [0, 0], [2, 0]], dtype), [100, 1])
    yield from raw.SoftmaxCrossEntropyWithLogits(features=finite, labels=labels)
    classes = fed(np.arange(len(FLOATS) ** 2) % 2)
    yield from raw.SparseSoftmaxCrossEntropyWithLogits(features=rows, labels=classes)
    yield from (tf.cast(x, to) for to in (tf.float32, tf.float64, tf.bool))
    in_range = fed([value for value in FLOATS if abs(value) <= 100], dtype)
    yield from (tf.cast(in_range, to) for to in (tf.int8, tf.int32, tf.int64))
    ties = tf.stack(fed.pairs(FLOATS[:-1], dtype), 1)
    yield from (tf.argmax(ties, 1), tf.argmin(ties, 1))

    column, few = x[:, None], fed([[0, 1, -2], [np.inf, 1, 0], [np.nan, 3, 3], [4, 5, 6]], dtype)
    yield from (column @ tf.transpose(column), tf.matmul(few, few, transpose_a=True))
    yield tf.matmul(tf.transpose(column), few[1:2], transpose_a=True)
    yield from (
        apply(kind, few[None], tf.transpose(few)[None]) for kind in ("BatchMatMul", "BatchMatMulV2")
    )
    yield raw.Einsum(inputs=[few, few], equation="ij,kj->ik")
    yield from (tf.nn.bias_add(few, few[1]), raw.BiasAddGrad(out_backprop=few))
    yield from (tf.nn.l2_loss(few[row]) for row in range(3))
    yield from (apply(kind, few[:0], 0) for kind in REDUCTIONS)
    yield tf.unsorted_segment_sum(few, fed([2, -1, 0, 2]), 4)


def on_integers(fed, dtype):
    a, b = fed.pairs(INTEGERS, dtype)
    rows = tf.stack([a, b], 1)
    yield from (
        apply(kind, a) for kind in ("Neg", "Abs", "Sign", "Square", "Round", "Relu", "Relu6")
    )
    yield from (apply(kind, a, b) for kind in ARITHMETIC)
    yield from (apply(kind, *fed.pairs(INTEGERS[1:], dtype)) for kind in DIVISIONS)
    yield from (apply(kind, rows, 1) for kind in [*REDUCTIONS, "ArgMax", "ArgMin"])
    yield from (tf.cast(a, to) for to in (tf.float32, tf.float64, tf.bool, tf.uint8, tf.int32))
    yield from (tf.matmul(rows[:9], rows[:9], transpose_b=True), tf.one_hot(a, 7))


def exact_multiples(fed):
    """One rounding before a floor, which the plan takes to be the same under XLA."""
    steps = tf.cast(fed(np.arange(3000)), tf.float32)
    for divisor in (3, 10, 41, 49, 100, 255, 1000):
        yield tf.floor(steps / divisor)
        yield tf.floor(steps / tf.cast(divisor, tf.float32))
        yield tf.floor(steps / fed(divisor, np.float32))
        yield tf.floor(steps / tf.fill([3000], fed(divisor, np.float32)))
        yield tf.floor(tf.cast(steps, tf.float64) / divisor)
        yield tf.floor(steps * (1 / divisor))
        yield steps // divisor
        yield steps % divisor


def on_shapes(fed):
    x = fed(np.reshape(FLOATS, [4, 6]), np.float32)
    yes, no = fed.pairs([True, False], bool)
    yield from (yes & no, yes | no, ~yes, tf.reduce_all([yes, no], 0), tf.reduce_any([yes, no], 0))
    yield from (tf.where(yes, x, -x), tf.where_v2(yes[:, None], x, 1.0))
    yield from tf.shape_n([x, x[0]])
    yield from tf.identity_n([x, yes])
    yield from (tf.reshape(x, [2, -1]), tf.squeeze(tf.expand_dims(x, 1)), tf.tile(x, [2, 1]))
    yield from (tf.fill([2, 3], x[3, 5]), tf.broadcast_to(x[3], [2, 6]), tf.concat([x, x], -1))
    yield from (*tf.unstack(x), *tf.split(x, 2), *tf.split(x, [1, -1], 1))
    yield from (tf.slice(x, [1, 2], [-1, 3]), x[-9:9, ::-2], x[3:1], tf.pad(x, [[1, 0], [0, 2]]))
    yield from tf.gradients(x[1:, ::2], x, x[:3, 3:])
    yield tf.dynamic_stitch([[0, 1, 2, 3], [3, 0, 4, 4]], [x, -x])
    yield from (tf.gather(x, fed([3, 0, 3])), tf.gather(x, fed([5, 0, 1, 5]), batch_dims=1))
    yield from (tf.reverse(x, [1]), tf.pad(x, [[1, 0], [0, 2]], constant_values=7))
    yield from (tf.gather_nd(x, fed([[3, 5], [0, 1]])), tf.gather_nd(x, fed([[[2]], [[0]]])))
    yield from (tf.matrix_band_part(x, 1, 0), tf.bitcast(x[:3], tf.int32))
    yield tf.cast(fed([0, 127, 255], np.uint8), tf.float32)
    yield from (tf.invert_permutation([2, 0, 1]), tf.range(7, -2, -3), tf.range(0, 1, 0.1))
    yield raw.BroadcastArgs(s0=[4, 1], s1=[6])
    yield from raw.BroadcastGradientArgs(s0=[4, 1], s1=[6])
    yield from raw.ConcatOffset(concat_dim=1, shape=[[4, 6], [4, 2]])
    yield tf.placeholder_with_default(x, None)
    seed = fed([-5, 2**62])
    yield from (tf.random.stateless_uniform([5, 7], seed), tf.random.stateless_normal([9], seed))


def on_control_flow(fed):
    x, state = fed(FLOATS, np.float32), variable([1.0, 2.0])
    for condition in (fed(True), fed(False)):
        yield tf.cond(condition, lambda: x + 1, lambda: -x)
        yield tf.cond(condition, lambda: state * 2, lambda: -state)
        yield from tf.gradients(tf.cond(condition, lambda: tf.sin(x) * x, lambda: -x), x)
        yield tf.cond(condition, lambda c=condition: tf.gather(x, tf.where(c, 1, 99)), lambda: 0.0)
        left, right = raw.Switch(data=x, pred=condition)
        inner = raw.Switch(data=right, pred=fed(False))
        yield from raw.Merge(inputs=[raw.Merge(inputs=[inner[0] * 2, -inner[1]])[0], left + 1])
        old = variable([1.0, 2.0], resource=False)
        left, right = raw.RefSwitch(data=old.op.outputs[0], pred=condition)
        both = [
            tf.assign_add(left, [1.0, 1.0]),
            tf.assign_sub(raw.RefIdentity(input=right), [5, 5]),
        ]
        yield raw.RefMerge(inputs=both)[0] * 2
        yield from (tf.is_variable_initialized(old), tf.is_variable_initialized(state))
    for fixed in (True, False):
        yield from tf.gradients(tf.cond(tf.constant(fixed), lambda: x * (x + 1), lambda: -x), x)
        left, right = raw.Switch(data=x, pred=fixed)
        yield from raw.Merge(inputs=[left + 1, right * 2])
    yield from (tf.function(lambda: x * 2)(), tf.function(lambda: state * 2)())
    with tf.control_dependencies([tf.group(raw.Assert(condition=fed(True), data=[x]))]):
        yield x + 0


def variable(value, resource=True):
    return tf.Variable(value, dtype=tf.float32, use_resource=resource)


def on_embeddings(fed):
    start = np.random.default_rng(0).normal(size=(7, 3))
    rows, gradient = fed([4, 0, 4, 6, 0, 4]), fed(start[:6] * [1, 0, -9], np.float32)
    optimisers = [
        tf.train.GradientDescentOptimizer(0.1),
        tf.train.AdamOptimizer(0.1),
        tf.train.AdagradOptimizer(0.1),
        tf.train.MomentumOptimizer(0.1, 0.9),
        tf.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
        tf.train.RMSPropOptimizer(0.1, momentum=0.5),
    ]
    for unused, resource in itertools.product(optimisers, (True, False)):
        table, update, optimiser = variable(start, resource), tf.no_op(), copy.deepcopy(unused)
        for shift in (0, 1):  # The second starts from slots that are not zero.
            with tf.control_dependencies([update]):
                slices = tf.IndexedSlices(gradient + 0, (rows + shift) % 7, tf.constant([7, 3]))
                update = optimiser.apply_gradients([(slices, table)])
        with tf.control_dependencies([update]):
            yield table.read_value() + 0
    table, squares = variable(start), variable(start**2)
    distinct, places = tf.unique(rows)
    sums = tf.unsorted_segment_sum(gradient, places, tf.shape(distinct)[0])
    inputs = table.handle, squares.handle, 0.1, 0.01, sums, distinct
    with tf.control_dependencies([apply("ResourceSparseApplyAdagradV2", *inputs)]):
        yield table.read_value()
    yield tf.scatter_sub(variable(start), rows, gradient).read_value()


def on_batch_norm(fed):
    random = np.random.default_rng(0)
    for layout, training in itertools.product(("NHWC", "NCHW"), (True, False)):
        x, dy = (fed(random.normal(*at, (5, 4, 1, 4)), np.float32) for at in ((3, 1), (0, 0.1)))
        given = [fed(random.uniform(1, 2, 4), np.float32) for _ in range(4)]
        statistics = [None, None] if training else given[2:]
        results = tf.nn.fused_batch_norm(x, *given[:2], *statistics, 1e-3, layout, training)
        yield from (*results, *tf.gradients(results[0], [x, *given[:2]], dy))
    yield from tf.nn.fused_batch_norm(x, *given, exponential_avg_factor=0.1)


def on_variables(fed, resource):
    start, gradient = map(np.float32, zip(*itertools.product(FLOATS, repeat=2), strict=True))
    gradient[gradient == 1e30] = 1e15  # Where a square overflows, the step is compared anyway.
    wide, narrow = [-1], [-1, 4]
    updates = [
        ("AssignVariableOp", 1, [], {}, wide),
        ("AssignAddVariableOp", 1, [], {}, wide),
        ("AssignSubVariableOp", 1, [], {}, wide),
        ("ResourceApplyGradientDescent", 1, [0.1], {}, wide),
        ("ResourceApplyAdadelta", 3, [0.1, 0.9, 1e-8], {}, wide),
        ("ResourceApplyAdaMax", 3, [0.81, 0.1, 0.9, 0.99, 1e-8], {}, wide),
        ("ResourceApplyRMSProp", 3, [0.1, 0.9, 0.5, 1e-8], {}, wide),
        ("ResourceApplyCenteredRMSProp", 4, [0.1, 0.9, 0.5, 1e-8], {}, wide),
    ]
    for flag in (False, True):
        nesterov, adam = {"use_nesterov": flag}, [0.81, 0.98, 0.1, 0.9, 0.99, 1e-8]
        updates += [
            ("ResourceApplyAdam", 3, adam, nesterov, wide),
            ("ResourceApplyAdam", 3, adam, nesterov, narrow),
            ("ResourceApplyAdagrad", 2, [0.1], {"update_slots": flag}, wide),
            ("ResourceApplyAdagradV2", 2, [0.1, 1e-8], {"update_slots": flag}, wide),
            ("ResourceApplyMomentum", 2, [0.1, ..., 0.9], nesterov, wide),
            ("ResourceApplyKerasMomentum", 2, [0.1, ..., 0.9], nesterov, wide),
        ]
    for kind, count, numbers, attrs, shape in updates:
        kind = kind if resource else kind.removeprefix("Resource").removesuffix("VariableOp")
        if not resource and kind in ("ApplyAdagradV2", "ApplyKerasMomentum"):
            continue
        slots = np.resize(np.float32([0, 0.25, 0.5, 0.01, 0]), start.shape)
        state = [variable(np.reshape(v, shape), resource) for v in [start] + [slots] * (count - 1)]
        numbers = numbers if ... in numbers else [*numbers, ...]
        given = [fed(gradient.reshape(shape) if n is ... else np.float32(n)) for n in numbers]
        names = getattr(raw, kind).__wrapped__.__code__.co_varnames
        inputs = dict(zip(names, [v.op.outputs[0] for v in state] + given, strict=False))
        with tf.control_dependencies([getattr(raw, kind)(**inputs, **attrs)]):
            results = [tf.identity(v.read_value(), name=kind) for v in state]
        yield from results
    table = variable(FLOATS)
    yield from (table.sparse_read(fed([23, 0, 21])), raw.VariableShape(input=table.handle))


def refused(fed):
    """Each is an error on the CPU, or has a result that depends on the processor."""
    x, table = fed(np.ones([2, 3], np.float32)), variable([1.0, 2.0])
    for bad in (-1, 3, 2**32):
        yield raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=fed([0, bad]))[0]
        yield from (tf.gather(x, fed([bad]), axis=1), table.sparse_read(fed([bad])))
        yield from (tf.gather_nd(x, fed([[0, bad]])), tf.scatter_add(table, fed([bad]), [1.0]).op)
        slices = tf.IndexedSlices(fed([1], np.float32), fed([bad]), tf.constant([2]))
        yield tf.train.AdagradOptimizer(0.1).apply_gradients([(slices, table)])
    yield tf.check_numerics(fed([0, np.inf]), "")
    yield tf.unsorted_segment_sum(x, fed([0, 2]), 2)
    yield raw.Assert(condition=fed(False), data=[x])
    yield from (apply(kind, fed([1, 2]), fed([1, 0])) for kind in DIVISIONS)
    for bad in (np.nan, np.inf, 2.0**31, -(2.0**32)):
        yield tf.cast(fed([0, bad], np.float32), tf.int32)
    yield from (tf.cast(fed([bad], np.float32), tf.uint8) for bad in (-1, 256))
    yield from (find(fed([1, np.nan, 2])) for find in (tf.argmax, tf.argmin))
    yield from (raw.Softmax(logits=fed([[0, bad]])) for bad in (np.inf, np.nan))
    yield raw.SoftmaxCrossEntropyWithLogits(features=fed([[0, -np.inf]]), labels=fed([[1.0, 0]]))[0]
    yield raw.Erf(x=fed([np.inf]))
    yield apply("SeluGrad", fed([1.0]), fed([np.nan]))
    yield tf.cond(fed(True), lambda: tf.gather(x, [2]), lambda: x[:1])
