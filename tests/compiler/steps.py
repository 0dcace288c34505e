"""Small training steps of many kinds, and the means to run them in different ways."""

import contextlib
import dataclasses

import numpy as np
import tensorflow.compat.v1 as tf

from monitrain.compiler.randomness import key_random_ops
from monitrain.compiler.step import Step
from monitrain.graph import Signature

BATCH, WIDTH, CLASSES = 8, 40, 3


def weights(*shape, resource=True):
    value = np.random.default_rng(shape).normal(scale=0.3, size=shape).astype(np.float32)
    return tf.Variable(value, use_resource=resource)


class Net:
    """A classifier under construction. A case changes `hidden` and returns what each run runs."""

    def __init__(self, resource=True):
        self.resource = resource
        self.x = tf.placeholder(tf.float32, [None, WIDTH], name="x")
        self.y = tf.placeholder(tf.int32, [None], name="y")
        self.training = tf.placeholder_with_default(False, [], name="training")
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False, use_resource=resource)
        self.hidden = tf.tanh(self.x @ weights(WIDTH, WIDTH, resource=resource))

    def train(self, optimizer=None, **options):
        logits = self.hidden @ weights(WIDTH, CLASSES, resource=self.resource)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=self.y, logits=logits)
        self.loss = tf.reduce_mean(losses)
        optimizer = optimizer or tf.train.GradientDescentOptimizer(0.1)
        return [optimizer.minimize(self.loss, self.step, **options)]


def adam(net):
    return net.train(tf.train.AdamOptimizer(0.01))


def decayed_momentum(net):
    rate = tf.train.exponential_decay(0.1, net.step, 2, 0.5, staircase=True)
    return net.train(tf.train.MomentumOptimizer(rate, 0.9, use_nesterov=True))


def piecewise_rmsprop(net):
    rate = tf.train.piecewise_constant(net.step, [1, 3], [0.01, 0.005, 0.001])
    return net.train(tf.train.RMSPropOptimizer(rate))


def sparse(net):
    net.hidden += tf.nn.embedding_lookup(weights(CLASSES, WIDTH), net.y)
    return net.train(tf.train.AdagradOptimizer(0.1))


def dropout(net):
    hidden = net.hidden
    net.hidden = tf.cond(net.training, lambda: tf.nn.dropout(hidden, rate=0.3), lambda: hidden)
    net.hidden += tf.random.normal([5])[4]
    return net.train()


def varying_branch(net):
    hidden = net.hidden
    net.hidden = tf.cond(net.x[0, 0] > 0, lambda: tf.sin(hidden) * hidden, lambda: hidden)
    return net.train()


def recurrent(net):
    kernel = weights(WIDTH, WIDTH)
    _, net.hidden = tf.while_loop(
        lambda i, h: i < 3, lambda i, h: (i + 1, tf.tanh(h @ kernel)), (0, net.hidden)
    )
    return net.train()


def bias_before_normalisation(net):
    """The bias has no true gradient, so Adam moves it by rounding errors alone."""
    hidden = net.hidden + weights(WIDTH)
    net.hidden = hidden - tf.reduce_mean(hidden, 0)
    return adam(net)


def optimiser_by_hand(net):
    net.hidden = tf.reduce_max(tf.reshape(tf.tile(net.hidden, [1, 2]), [-1, WIDTH, 2]), 2)
    net.train()
    variables = tf.trainable_variables()
    gradients = tf.gradients(net.loss, variables)
    with tf.control_dependencies(gradients):
        return [
            tf.group([v.assign_sub(0.1 * g) for v, g in zip(variables, gradients, strict=True)])
        ]


def called_function(net):
    kernel = weights(WIDTH, WIDTH)
    net.hidden = tf.function(lambda h: tf.nn.relu(h @ kernel), autograph=False)(net.hidden)
    return net.train()


def moving_averages(net):
    mean, variance = tf.nn.moments(net.hidden, [0])
    net.hidden = tf.nn.batch_normalization(net.hidden, mean, variance, None, None, 1e-3)
    seen = tf.Variable(tf.zeros([WIDTH]), trainable=False, use_resource=True)
    with tf.control_dependencies([seen.assign_sub(0.1 * (seen - mean))]):
        train_op = net.train(colocate_gradients_with_ops=True)
    with tf.control_dependencies(train_op), tf.device("/cpu:0"):
        return [tf.train.ExponentialMovingAverage(0.9, net.step).apply(tf.trainable_variables())]


def remembered_batch(net):
    last = tf.Variable(tf.zeros([BATCH, WIDTH]), trainable=False, use_resource=True)
    net.hidden += last
    with tf.control_dependencies(net.train()):
        return [last.assign(net.x).op]


def several_runs(net):
    (train_op,) = net.train()
    critic = tf.train.AdamOptimizer(0.01).minimize(tf.reduce_mean(net.hidden**2))
    return [critic, critic, train_op]


def convolution(net):
    image = tf.nn.conv2d(tf.reshape(net.hidden, [-1, 5, 8, 1]), weights(3, 3, 1, 1), 1, "SAME")
    net.hidden = tf.reshape(image, [-1, WIDTH])
    return net.train()


@dataclasses.dataclass
class Case:
    net: Net
    runs: list
    shapes: dict
    constants: dict
    variables: list

    @property
    def step(self):
        return Step(tuple(self.runs), self.shapes, self.constants, self.net.loss)

    @contextlib.contextmanager
    def session(self):
        with tf.Session(graph=self.net.x.graph) as session:
            session.run([variable.initializer for variable in self.variables])
            self.initial = session.run(self.variables)
            yield session

    def reset(self, session):
        sources = [variable.initializer.inputs[1] for variable in self.variables]
        feeds = dict(zip(sources, self.initial, strict=True))
        session.run([variable.initializer for variable in self.variables], feeds)

    def batches(self, steps):
        """A feed dict for each run of `steps` steps."""
        random = np.random.default_rng(0)
        return [
            {
                feed: (
                    random.normal(size=shape)
                    if feed is self.net.x
                    else random.integers(3, size=shape)
                ).astype(feed.dtype.as_numpy_dtype)
                for feed, shape in self.shapes.items()
            }
            | self.constants
            for _ in range(steps * len(self.runs))
        ]

    def on_stock(self, batches):
        """The variables after `batches`, and the last loss."""
        with self.session() as session:
            for index, batch in enumerate(batches):
                results = session.run(list(self.runs[index % len(self.runs)].fetches), batch)
            return session.run(self.variables), results[-1]


def build(case, *, v1_control_flow=False, resource=True):
    was_v2 = tf.control_flow_v2_enabled()
    (tf.disable_control_flow_v2 if v1_control_flow else tf.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            net = Net(resource)
            ops = case(net)
            key = key_random_ops(ops).key
            variables = tf.global_variables()
    finally:
        (tf.enable_control_flow_v2 if was_v2 else tf.disable_control_flow_v2)()
    graph.finalize()
    shapes = {net.x: (BATCH, WIDTH), net.y: (BATCH,), net.training: ()}
    if key is not None:
        shapes[key] = (2,)
    fetches = [(op,) for op in ops[:-1]] + [(ops[-1], net.loss)]
    runs = [Signature(tuple(shapes), fetched) for fetched in fetches]
    return Case(net, runs, shapes, {net.training: np.array(True)}, variables)


V1 = {"v1_control_flow": True}
CASES = {  # How to build each, and the path it should take.
    "adam": (adam, {}, "xla"),
    "reference variables": (adam, {"resource": False}, "xla"),
    "decayed momentum": (decayed_momentum, {}, "xla"),
    "piecewise rate": (piecewise_rmsprop, {}, "xla"),
    "piecewise rate v1": (piecewise_rmsprop, V1, "xla"),
    "sparse": (sparse, {}, "xla"),
    "dropout": (dropout, {}, "xla"),
    "dropout v1": (dropout, V1, "xla"),
    "varying branch": (varying_branch, {}, "xla"),
    "varying branch v1": (varying_branch, V1, "xla"),
    "while": (recurrent, {}, "loop"),
    "while v1": (recurrent, V1, "loop"),
    "bias before normalisation": (bias_before_normalisation, {}, "xla"),
    "optimiser by hand": (optimiser_by_hand, {}, "xla"),
    "function": (called_function, {}, "xla"),
    "moving averages": (moving_averages, {}, "xla"),
    "remembered batch": (remembered_batch, {}, "xla"),
    "several runs": (several_runs, {}, "xla"),
    "convolution": (convolution, {}, "loop"),
}
