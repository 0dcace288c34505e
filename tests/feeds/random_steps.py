"""Random graphs, with a random choice of what to feed and fetch."""

import random

import tensorflow as tf

from tests.feeds.cases import Step, control_flow, ph


class _Builder:
    """Grows a graph of float scalars. Each public method adds one kind of op."""

    def __init__(self, rng):
        self.rng = rng
        self.inputs = [ph(f"p{i}") for i in range(rng.randint(2, 5))]
        self.tensors = [*self.inputs, tf.constant(0.0), tf.constant(1.0)]
        self.ops = []

    def _any(self):
        return self.rng.choice(self.tensors)

    def _dependencies(self):
        return self.rng.sample(self.tensors + self.ops, 2)

    def _predicate(self):
        kind = self.rng.randrange(4)
        if kind == 0:
            return tf.constant(self.rng.random() < 0.5)
        return self._any() > (self._any() if kind == 1 else 0.5)

    def add(self):
        return [self._any() + self._any()]

    def multiply(self):
        return [self._any() * self._any()]

    def unary(self):
        return [self.rng.choice([tf.tanh, tf.identity, tf.negative, tf.stop_gradient])(self._any())]

    def shape(self):
        return [tf.cast(tf.raw_ops.Size(input=self._any()), tf.float32)]

    def default(self):
        return [tf.compat.v1.placeholder_with_default(self._any(), ())]

    def stack(self):
        stacked = tf.stack([self._any(), self._any()])
        stacked = self.rng.choice([stacked, tf.identity(stacked), stacked * 1.0])
        return [stacked[0], tf.reduce_sum(stacked), *tf.unstack(stacked)]

    def identity_n(self):
        return tf.identity_n([self._any(), self._any()])

    def select(self):
        return [tf.where(self._predicate(), self._any(), self._any())]

    def control(self):
        with tf.control_dependencies(self._dependencies()):
            return [self.rng.choice([tf.identity, tf.tanh])(self._any())]

    def group(self):
        self.ops.append(tf.group(self._dependencies()))
        return []

    def check(self):
        holds = tf.logical_or(self._predicate(), True)
        self.ops.append(tf.raw_ops.Assert(condition=holds, data=[self._any()]))
        return []

    def assign(self):
        variable = tf.compat.v1.Variable(0.0, use_resource=self.rng.random() < 0.7)
        with tf.control_dependencies(self._dependencies()[: self.rng.randrange(2)]):
            self.ops.append(variable.assign_add(self._any()).op)
        return [tf.identity(variable)]

    def cond(self):
        a, b, c = self._any(), self._any(), self._any()
        with control_flow(self.rng.choice([1, 2])):
            return tf.cond(self._predicate(), lambda: [a + 1, b * 2], lambda: [c - 1, a * 3])

    def loop(self):
        a, b = self._any(), self._any()
        count = self.rng.choice([0, 2, tf.cast(self._any() > 0.5, tf.int32)])
        start = [0, self._any(), self._any()]
        with control_flow(self.rng.choice([1, 2])):
            body = lambda i, s, t: (i + 1, s + a, t * b)  # noqa: E731
            return tf.while_loop(lambda i, *_: i < count, body, start)[1:]

    def call(self):
        a, b = self._any(), self._any()
        return tf.function(lambda c, unused: [a + c, b * 2], autograph=False)(
            self._any(), self._any()
        )


_CHEAP = "add add multiply unary shape default stack identity_n select control group check assign"
_KINDS = _CHEAP.split() * 2 + ["cond", "loop", "call"]


def random_steps(seed, count):
    """Build a random graph in the default one, and return `count` steps on it."""
    rng = random.Random(seed)
    builder = _Builder(rng)
    for _ in range(rng.randint(4, 12)):
        builder.tensors += getattr(builder, rng.choice(_KINDS))()
    graph = tf.compat.v1.get_default_graph()
    computed = builder.tensors[len(builder.inputs) + 2 :]
    feedable = [tensor for tensor in computed if graph.is_feedable(tensor)]
    targets = builder.tensors[-8:] + builder.ops + [tensor.op for tensor in computed[-2:]]
    steps = []
    for _ in range(count):
        fed = [tensor for tensor in builder.inputs if rng.random() < 0.6]
        fed += rng.sample(feedable, min(len(feedable), rng.choice([0, 0, 1, 2])))
        feeds = {tensor: rng.choice([0.0, 1.0]) for tensor in fed}
        steps.append(Step(rng.sample(targets, rng.randint(1, 2)), feeds))
    return steps
