"""Small uses of tf.contrib, which run on TensorFlow 1.15 (Python 3.7) and under monitrain.

To record, run this on TensorFlow 1.15.5: `python cases.py recorded.json`.
Each case gives its results, its variables with how they start, and their gradients.
"""

import functools
import json
import os
import sys
import tempfile
import traceback
import zlib

import numpy as np
import tensorflow as tf

contrib = tf.contrib
rnn, seq2seq, legacy, slim = contrib.rnn, contrib.seq2seq, contrib.legacy_seq2seq, contrib.slim
nest = contrib.framework.nest
CASES = {}
LENGTHS = [4, 2, 1]


def case(function=None, **variants):
    """Register a case, or one for each keyword, whose value is the case's argument."""
    if function is None:
        return functools.partial(case, **variants)
    for name, argument in variants.items():
        CASES[function.__name__ + "." + name] = functools.partial(function, argument)
    if not variants:
        CASES[function.__name__] = function
    return function


def numbers(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype("float32")


def data(name, *shape):
    """An input whose gradient is recorded, and whose batch size the graph does not know."""
    return tf.placeholder_with_default(tf.Variable(tf.zeros(shape), name=name), (None, *shape[1:]))


def ids(name, *shape):
    return tf.constant(((numbers(name, *shape) + 1) * 2.5).astype("int32"))


def attempt(function):
    """The result, or the kind of error."""
    try:
        return function()
    except (ValueError, KeyError, TypeError) as error:
        return type(error).__name__


def started():
    """A session in which each trainable variable has values that follow from its name."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It takes most of the time.
    session, trained = tf.Session(config=config), tf.trainable_variables()
    starts = [tf.global_variables_initializer(), tf.local_variables_initializer()]
    session.run([*starts, tf.tables_initializer()])
    feeds = {v.initializer.inputs[1]: numbers(v.op.name, *v.shape.as_list()) for v in trained}
    session.run([v.initializer for v in trained], feeds)
    return session


def drain(dataset):
    element, found = dataset.make_one_shot_iterator().get_next(), []
    with tf.Session() as session:
        try:
            while True:
                found.append(session.run(element))
        except tf.errors.OutOfRangeError:
            return found


# layers, slim and framework


@case
def layers():
    layers, x = contrib.layers, data("x", 3, 6, 6, 2)
    with slim.arg_scope([slim.conv2d], weights_regularizer=layers.l2_regularizer(0.1)):
        x = slim.repeat(x, 2, slim.conv2d, 4, 3, normalizer_fn=slim.batch_norm)
    x = layers.batch_norm(x, is_training=tf.placeholder_with_default(True, ()), scale=True)
    x = layers.batch_norm(x, updates_collections=None, fused=False, scope="in_place")
    x = layers.instance_norm(slim.separable_conv2d(x, 4, 3, 1))
    x = layers.group_norm(slim.conv2d_transpose(slim.max_pool2d(x, 2), 4, 2, 2), 2)
    x = slim.dropout(layers.flatten(x), is_training=tf.placeholder_with_default(False, ()))
    x = layers.layer_norm(layers.fully_connected(x, 3, tf.tanh))
    updates = len(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    return x, tf.losses.get_regularization_loss(), updates, len(slim.get_model_variables())


@case
def slim_resnet():
    from tensorflow.contrib.slim.nets import resnet_v1
    from tensorflow.contrib.slim.python.slim.nets import resnet_utils

    blocks = [resnet_v1.resnet_v1_block("block1", 2, 1, 2)]
    with slim.arg_scope(resnet_utils.resnet_arg_scope()):
        net, ends = resnet_v1.resnet_v1(data("x", 2, 8, 8, 3), blocks, 3, include_root_block=False)
    return net, sorted(ends)


@case
def slim_training():
    loss = contrib.losses.mean_squared_error(slim.linear(numbers("x", 4, 2), 1), tf.ones([4, 1]))
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    step = slim.learning.create_train_op(loss, optimizer, clip_gradient_norm=1.0)
    other = contrib.layers.optimize_loss(
        loss, tf.train.get_global_step(), 0.1, "Adam", None, None, 1.0
    )
    mean, update = contrib.metrics.streaming_pearson_correlation(numbers("a", 5), numbers("b", 5))
    session = started()
    return [session.run(op) for op in (step, step, other, other, update, mean)]


@case
def slim_decoder():
    decoding = slim.tfexample_decoder
    png = tf.Session().run(tf.image.encode_png(np.full([2, 2, 3], 7, "uint8")))
    image = tf.train.Feature(bytes_list=tf.train.BytesList(value=[png]))
    record = tf.train.Example(features=tf.train.Features(feature={"image/encoded": image}))
    keys = {k: tf.FixedLenFeature((), tf.string, "png") for k in ("image/encoded", "image/format")}
    decoder = decoding.TFExampleDecoder(keys, {"image": decoding.Image()})
    return decoder.decode(record.SerializeToString(), ["image"])


@case
def embeddings():
    first = contrib.layers.embed_sequence(ids("ids", 2, 3), 5, 2, scope="words")
    again = contrib.layers.embed_sequence(ids("more", 2, 3), unique=True, scope="words", reuse=True)
    sparse = tf.SparseTensor([[0, 0], [0, 1], [2, 0]], np.array([1, 3, -1]), [3, 2])
    bags = contrib.layers.safe_embedding_lookup_sparse([tf.trainable_variables()[0]], sparse)
    return first, again, bags, len(contrib.framework.get_model_variables())


@case
def lookup():
    lookup, words = contrib.lookup, tf.constant(["b", "z", "a"])
    table = lookup.HashTable(lookup.KeyValueTensorInitializer(["a", "b"], [5, 6]), -1, "shared")
    return (
        table.lookup(words),
        table.init is table.initializer,
        lookup.index_table_from_tensor(mapping=["a", "b"], num_oov_buckets=1).lookup(words),
        lookup.index_to_string(tf.constant([0, 3], tf.int64), mapping=["a"]),
        lookup.string_to_index(words, ["a", "b"]),
    )


@case
def datasets():
    data, five = contrib.data, tf.data.Dataset.range(5)
    pairs = five.map(lambda x: (x, {"y": -x}))
    transformed = [
        five.apply(data.batch_and_drop_remainder(2)),
        five.map(tf.range).apply(data.padded_batch_and_drop_remainder(2, [None])),
        five.apply(data.sliding_window_batch(2, window_shift=2, window_stride=2)),
        pairs.apply(data.sliding_window_batch(3, 2)),
        five.apply(data.map_and_batch(tf.square, 2)),
    ]
    mixed = drain(five.apply(data.sloppy_interleave(tf.data.Dataset.range, 2)))
    return list(map(drain, transformed)), sorted(mixed)


# rnn


@case(
    layer_norm=lambda: rnn.LayerNormBasicLSTMCell(3, norm_gain=0.5, norm_shift=0.1),
    layer_norm_off=lambda: rnn.LayerNormBasicLSTMCell(3, 0.5, layer_norm=False),
    lstm_block=lambda: rnn.MultiRNNCell(
        [rnn.LSTMBlockCell(3), rnn.LSTMBlockCell(2, 0.5, use_peephole=True)]
    ),
    gru_block=lambda: rnn.MultiRNNCell([rnn.GRUBlockCell(3), rnn.GRUBlockCellV2(2)]),
    nas=lambda: rnn.MultiRNNCell([rnn.NASCell(3), rnn.NASCell(3, 2, True)]),
    projections=lambda: rnn.OutputProjectionWrapper(
        rnn.InputProjectionWrapper(rnn.BasicLSTMCell(3), 4, tf.tanh), 2
    ),
    highway=lambda: rnn.MultiRNNCell(
        [rnn.HighwayWrapper(rnn.GRUCell(2)), rnn.HighwayWrapper(rnn.BasicRNNCell(2), False, 2.0)]
    ),
    attention=lambda: rnn.AttentionCellWrapper(rnn.LSTMCell(3), 2, attn_vec_size=4),
    attention_flat=lambda: rnn.AttentionCellWrapper(rnn.GRUCell(3), 2, 2, state_is_tuple=False),
)
def cell(make):
    return tf.nn.dynamic_rnn(make(), data("x", 3, 4, 2), LENGTHS, dtype=tf.float32)


@case
def conv_lstm():
    plain = rnn.Conv2DLSTMCell(input_shape=[3, 3, 2], output_channels=2, kernel_shape=[2, 3])
    flat = rnn.ConvLSTMCell(1, [3, 2], 1, [2], False, False, 0.5)
    return [
        tf.nn.static_rnn(cell, [data(name, 2, *shape)] * 2, dtype=tf.float32)
        for name, cell, shape in [("x", plain, (3, 3, 2)), ("y", flat, (3, 2))]
    ]


@case
def fused():
    x, lengths = tf.transpose(data("x", 3, 5, 2), [1, 0, 2]), tf.constant([4, 2, 0])
    start = rnn.LSTMStateTuple(data("c", 3, 2), data("h", 3, 2))
    backward = rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(3))
    adapted = rnn.TimeReversedFusedRNN(rnn.FusedRNNCellAdaptor(rnn.GRUCell(2), True))
    return (
        rnn.LSTMBlockFusedCell(3)(x, dtype=tf.float32),
        rnn.LSTMBlockFusedCell(2, 0.5, None, True)(x, start, sequence_length=lengths),
        backward(x, dtype=tf.float32, sequence_length=lengths),
        adapted(tf.unstack(x), dtype=tf.float32),
        rnn.FusedRNNCellAdaptor(rnn.BasicRNNCell(2))(x, dtype=tf.float32, sequence_length=lengths),
    )


@case(dynamic=True, static=False)
def stack(dynamic):
    cells, x = [[rnn.GRUCell(2), rnn.BasicRNNCell(3)] for _ in "fb"], data("x", 3, 4, 2)
    if dynamic:
        return rnn.stack_bidirectional_dynamic_rnn(*cells, x, None, None, tf.float32, LENGTHS)
    return rnn.stack_bidirectional_rnn(*cells, tf.unstack(x, axis=1), dtype=tf.float32)


# seq2seq


def table():
    return tf.get_variable("table", [5, 2])


def decode(cell, helper, state=None, **options):
    state = cell.zero_state(3, tf.float32) if state is None else state
    decoder = seq2seq.BasicDecoder(cell, helper, state, tf.layers.Dense(5))
    return seq2seq.dynamic_decode(decoder, **options)


def custom_helper():
    return seq2seq.CustomHelper(
        lambda: (tf.constant([False, True, False]), tf.ones([3, 5])),
        lambda time, outputs, state: tf.fill([3], time),
        lambda time, outputs, state, sample_ids: (sample_ids > 1, tf.tanh(outputs), state),
    )


def scheduled_helper(chance):
    # Logits this far apart make each draw certain.
    helper = seq2seq.ScheduledEmbeddingTrainingHelper(data("x", 3, 4, 2), LENGTHS, table(), chance)
    sample = helper.sample
    helper.sample = lambda time, outputs, state: sample(time, outputs * 1e6, state)
    return helper


@case(
    training=lambda: seq2seq.TrainingHelper(data("x", 3, 4, 2), LENGTHS),
    greedy=lambda: seq2seq.GreedyEmbeddingHelper(table(), [0, 1, 2], 3),
    sample=lambda: seq2seq.SampleEmbeddingHelper(table(), [0, 1, 2], 3, 1e-6),
    scheduled=lambda: scheduled_helper(1.0),
    scheduled_never=lambda: scheduled_helper(0.0),
    custom=custom_helper,
    inference=lambda: seq2seq.InferenceHelper(
        tf.tanh, [5], tf.float32, data("x", 3, 5), lambda sample: sample[:, 0] > 0, tf.square
    ),
)
def helper(make):
    return decode(rnn.GRUCell(3), make(), maximum_iterations=5)


@case
def decode_imputed():
    helper = seq2seq.TrainingHelper(tf.reshape(data("x", 4, 3, 2), [4, 3, 2]), [4, 2, 0], True)
    return decode(rnn.LSTMCell(3), helper, output_time_major=True, impute_finished=True, scope="d")


@case(
    luong=lambda *given: seq2seq.LuongAttention(*given, scale=True),
    bahdanau=lambda *given: seq2seq.BahdanauAttention(*given),
    normalized=lambda *given: seq2seq.BahdanauAttention(*given, True, tf.sigmoid, -2.0),
    monotonic=lambda *given: seq2seq.BahdanauMonotonicAttention(*given, score_bias_init=0.5),
    luong_monotonic=lambda *given: seq2seq.LuongMonotonicAttention(*given),
    several=lambda *given: [seq2seq.LuongAttention(*given), seq2seq.BahdanauAttention(*given)],
)
def attention(make):
    mechanism = make(3, data("memory", 3, 4, 2), LENGTHS)
    sizes = [2, 3] if isinstance(mechanism, list) else 2
    cell = seq2seq.AttentionWrapper(rnn.LSTMCell(3), mechanism, sizes, alignment_history=True)
    first = rnn.LSTMStateTuple(data("c", 3, 3), data("h", 3, 3))
    state = cell.zero_state(3, tf.float32).clone(cell_state=first)
    helper = seq2seq.TrainingHelper(data("x", 3, 4, 2), [2, 3, 1])
    return decode(cell, helper, state, impute_finished=True)


@case
def attention_on_unknown_lengths():
    memory = tf.placeholder_with_default(numbers("memory", 3, 4, 2), [None, None, 2])
    mechanism = seq2seq.BahdanauAttention(3, memory)
    options = {"output_attention": False, "initial_cell_state": data("h", 3, 3), "name": "look"}
    cell = seq2seq.AttentionWrapper(rnn.GRUCell(3), mechanism, **options)
    return tf.nn.dynamic_rnn(cell, data("x", 3, 2, 2), dtype=tf.float32)


@case
def attention_functions():
    stop, start = tf.sigmoid(data("p", 2, 4)), tf.one_hot([0, 2], 4)
    return (
        seq2seq.monotonic_attention(stop, start, "recursive"),
        seq2seq.monotonic_attention(tf.constant([[0.0, 1, 1, 0]] * 2), start, "hard"),
        seq2seq.safe_cumprod(stop, axis=1),
        seq2seq.hardmax(stop),
    )


@case(plain=(0.0, 0.0, 1), length=(2.0, 0.0, 2), coverage=(0.6, 0.4, 4), unfinished=(0.0, 0.0, 0))
def beam_search(settings):
    length_penalty, coverage_penalty, end = settings
    memory, lengths = seq2seq.tile_batch((data("memory", 3, 4, 2), tf.constant(LENGTHS)), 3)
    mechanism = seq2seq.LuongAttention(3, memory, lengths)
    cell = seq2seq.AttentionWrapper(rnn.LSTMCell(3), mechanism, 4, alignment_history=True)
    start = tf.placeholder_with_default([0, 1, 2], [None])
    state = cell.zero_state(tf.size(start) * 3, tf.float32)
    decoder = seq2seq.BeamSearchDecoder(
        cell, table(), start, end, state, 3, tf.layers.Dense(5), length_penalty, coverage_penalty
    )
    return nest.map_structure(tf.stop_gradient, seq2seq.dynamic_decode(decoder, False, False, 6))


@case
def gather_tree():
    return seq2seq.gather_tree(ids("ids", 5, 3, 5), ids("parents", 5, 3, 5), [5, 3, 0], 4)


@case
def sequence_loss():
    given = (
        data("logits", 3, 4, 5),
        ids("ids", 3, 4),
        tf.sequence_mask([4, 2, 0], 4, tf.float32) * 2,
    )
    options = [[bool(bits >> place & 1) for place in range(4)] for bits in range(16)]
    return [attempt(functools.partial(seq2seq.sequence_loss, *given, *each)) for each in options]


# legacy_seq2seq


def steps(name, count=2):
    return [data(name + str(step), 3, 2) for step in range(count)]


def words(name, count=3):
    return tf.unstack(ids(name, count, 3))


@case
def legacy_plain():
    def loop(output, step):
        return output * tf.get_variable_scope().reuse / step

    return (
        legacy.basic_rnn_seq2seq(steps("a"), steps("b"), rnn.GRUCell(2)),
        legacy.tied_rnn_seq2seq(steps("c"), steps("d", 3), rnn.BasicLSTMCell(2), loop),
    )


@case
def legacy_attention():
    given = steps("x"), data("h", 3, 3), data("memory", 3, 4, 2), rnn.GRUCell(3)
    return legacy.attention_decoder(*given, 4, 2, initial_state_attention=True)


@case(taught=False, fed=True, switched=None)
def legacy_embedding(feed):
    feed = tf.placeholder_with_default(True, ()) if feed is None else feed
    given = words("a", 2), words("b"), rnn.LSTMCell(2), 5, 5, 2
    projection = (tf.get_variable("w", [2, 5]), tf.get_variable("b", [5])) if feed is True else None
    return legacy.embedding_rnn_seq2seq(*given, projection, feed)


@case(mean=False, each=True)
def legacy_buckets(per_example):
    def new_cell():
        return rnn.DropoutWrapper(rnn.GRUCell(2), keep if shared else 1.0)

    # 1.15 fails to copy a cell that has been used, or that holds a tensor. Ours must not.
    shared, keep = "monitrain" in sys.modules, tf.placeholder_with_default(1.0, ())
    first = new_cell()

    def model(source, target):
        cell = first if shared else new_cell()
        return legacy.embedding_attention_seq2seq(
            source, target, cell, 5, 5, 2, feed_previous=per_example
        )

    given = words("a"), words("b"), words("c"), [tf.constant([1.0, 0.5, 0.0])] * 3
    return legacy.model_with_buckets(*given, [(1, 1), (2, 2)], model, None, per_example)


# crf


@case(long=[4, 2, 1, 0], one_step=[1, 1, 1, 1])
def crf(lengths):
    scores, tags = data("scores", 4, max(lengths), 5), ids("tags", 4, max(lengths))
    given = tf.ones([5, 5]) if max(lengths) == 1 else None
    likelihood, transitions = contrib.crf.crf_log_likelihood(
        scores, tags, tf.constant(lengths), given
    )
    best = contrib.crf.crf_decode(scores, transitions, tf.constant(lengths))
    return likelihood, best, contrib.crf.viterbi_decode(numbers("s", 6, 3), numbers("t", 3, 3))


# opt, training and the rest


@case(
    lazy_adam=lambda: contrib.opt.LazyAdamOptimizer(0.1),
    nadam=lambda: contrib.opt.NadamOptimizer(0.1),
    adamw=lambda: contrib.opt.AdamWOptimizer(0.2, 0.1),
    momentumw=lambda: contrib.opt.MomentumWOptimizer(tf.constant(0.2), 0.1, 0.5),
    extended=lambda: contrib.opt.extend_with_decoupled_weight_decay(tf.train.AdagradOptimizer)(
        0.2, learning_rate=0.1
    ),
    clipped=lambda: contrib.estimator.clip_gradients_by_norm(tf.train.MomentumOptimizer(1, 0.5), 1),
)
def optimizer(make):
    rows, loss = tf.placeholder(tf.int32, [None]), 0
    # The gradients do not depend on the variables, as 1.15 may decay one before it is read.
    slopes = tf.gather(numbers("slopes", 4, 2), rows * tf.size(rows) % 4)
    for name, resource in (("reference", False), ("resource", True)):
        sparse = tf.get_variable(name + "_table", [4, 2], use_resource=resource)
        dense = tf.get_variable(name + "_vector", [2], use_resource=resource)
        loss += tf.reduce_sum((tf.gather(sparse, rows) + dense) * slopes)
    optimizer = make()
    kind, some = type(optimizer).__name__, {"decay_var_list": tf.trainable_variables()[1:]}
    if kind == "MomentumWOptimizer":
        step = optimizer.apply_gradients(optimizer.compute_gradients(loss), **some)
    else:
        options = some if kind == "AdamWOptimizer" else {}
        step = optimizer.minimize(loss, tf.train.create_global_step(), **options)
    session = started()
    for chosen in ([0, 1, 1], [2], [0, 2]):
        session.run(step, {rows: chosen})
    return session.run({v.op.name: v for v in tf.global_variables()})


@case
def moving_average():
    optimizer = contrib.opt.MovingAverageOptimizer(tf.train.MomentumOptimizer(0.1, 0.5), 0.7)
    weight = tf.get_variable("w", initializer=[1.0, 2.0])
    step = optimizer.minimize(tf.reduce_sum(weight**2))
    saver, session = optimizer.swapping_saver(), tf.Session()
    for op in (tf.global_variables_initializer(), step, step):
        session.run(op)
    path = saver.save(session, "averages/model")
    names = [name for name, _ in contrib.framework.list_variables(path)]
    return {name: contrib.framework.load_variable(path, name) for name in names}


@case
def scipy_optimizer():
    a, b = tf.get_variable("a", [2], tf.float64), tf.get_variable("b", [], tf.float64)
    target, seen = tf.placeholder(tf.float64, [2]), []
    loss = tf.reduce_sum((a - target) ** 2) + (b - 1) ** 2
    interface = contrib.opt.ScipyOptimizerInterface
    bounded = interface(loss, var_to_bounds={a: (None, [2.0, 9.0])}, options={"maxiter": 50})
    constrained = interface(loss, [a], [a[0] - a[1]], [1 - a[0]], method="SLSQP")
    session = started()
    bounded.minimize(session, {target: [3, 4]}, [loss], loss_callback=seen.append)
    first = session.run([a, b])
    constrained.minimize(session, {target: [3, 4]})
    return first, seen[0], seen[-1], session.run([a, b])


@case
def hparams():
    def fresh():
        return contrib.training.HParams(n=1, x=0.5, on=True, s="a", xs=[1.0], ss=("p",), none=None)

    lines = """n=3,x=2;on=false, s=b/c.d;on=0;on=maybe;xs=[1, 2e1],ss=[u,v];xs=[];s=;s=a b ,n= 2;
        n=1.5;xs=2;n=[1];xs[0]=2;n=1,n=2;other=1;n;n=2,;;none=3"""
    texts = lines.split(";")
    values = [2, 2.0, True, "2", [2], (2,), None]
    edited = fresh().parse_json('{"x": 3, "ss": ["q"]}')
    edited.add_hparam("more", 2)
    edited.del_hparam("n")
    edited.s = "assigned"
    return [
        [attempt(lambda text=text: fresh().parse(text.strip()).to_json()) for text in texts],
        [
            attempt(lambda n=name, v=value: repr(fresh().override_from_dict({n: v}).get(n)))
            for name in ("n", "x", "on", "s", "xs", "none", "other")
            for value in values
        ],
        [attempt(lambda n=name: fresh().add_hparam(n, 1)) for name in ("n", "values", "none")],
        [repr(edited), edited.to_json(sort_keys=True), "n" in edited, edited.get("n", 7)],
        repr(contrib.training.parse_values("a[1]=2,a[0]=3,b=x", {"a": int}, True)),
    ]


@case
def bucketing():
    length = tf.data.Dataset.from_tensor_slices([1, 5, 2, 3, 7, 1, 4]).make_one_shot_iterator()
    length = length.get_next()
    batch = contrib.training.bucket_by_sequence_length(
        length,
        {"x": tf.range(length), "y": -length},
        2,
        [3, 5],
        dynamic_pad=True,
        allow_smaller_final_batch=True,
        keep_input=length < 7,
    )
    found = []
    with tf.train.MonitoredSession() as session:
        while True:
            found.append(session.run(batch))
    return sorted(found, key=lambda each: list(each[0])), str(batch[1]["x"].shape)


@case
def vocabulary():
    from tensorflow.contrib import learn

    texts = ["the cat's HTTPServer, the CamelCase re-run", "café b a the b a café 3.5"]
    found = []
    for least in (0, 1):
        learn.preprocessing.VocabularyProcessor(6, least).fit(texts).save("vocabulary")
        words = learn.preprocessing.VocabularyProcessor.restore("vocabulary")
        rows = list(words.transform([*texts, "new a"]))
        found += [rows, list(words.reverse(rows)), repr(sorted(words.vocabulary_._mapping.items()))]
    return found


@case
def predictor():
    def model(features, mode):
        y = features["x"] * tf.get_variable("w", initializer=2.0)
        step = tf.train.get_or_create_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, {"y": y}, tf.reduce_sum(y), step)

    serve = tf.estimator.export.build_raw_serving_input_receiver_fn(
        {"x": tf.placeholder(tf.float32, [None], "x")}
    )
    estimator = tf.estimator.Estimator(model, "model").train(lambda: {"x": tf.ones(1)}, steps=1)
    loaded = contrib.predictor.from_saved_model(estimator.export_saved_model("export", serve))
    live = contrib.predictor.from_estimator(estimator, serve)
    return loaded({"x": [1, 2]}), live({"x": [3]}), attempt(lambda: loaded({"z": [1]}))


@case
def distributions():
    ds, loc, scale = contrib.distributions, data("loc", 2, 3), tf.exp(data("scale", 2, 3))
    normal, standard = ds.MultivariateNormalDiag(loc, scale), ds.MultivariateNormalDiag(tf.zeros(3))
    wide = ds.MultivariateNormalDiag(loc, scale_identity_multiplier=[2.0, 3.0])
    classes, others = ds.OneHotCategorical(loc), ds.OneHotCategorical(probs=tf.nn.softmax(scale))
    relaxed = ds.RelaxedOneHotCategorical(0.5, loc)
    samples = [each.sample(20000, seed=1) for each in (normal, classes, relaxed)]
    winners = tf.one_hot(tf.argmax(samples[2], -1), 3)
    means = [tf.reduce_mean(tf.cast(each, tf.float32), 0) for each in (*samples[:2], winners)]
    expected = [loc, classes.probs, classes.probs]
    return (
        [normal.log_prob(scale), normal.entropy(), normal.covariance(), normal.mode()],
        [ds.kl_divergence(normal, standard), wide.prob(scale), wide.stddev()],
        [classes.log_prob([0, 1, 0]), classes.mode(), ds.kl_divergence(classes, others)],
        relaxed.log_prob(tf.nn.softmax(scale)),
        [tf.reduce_all(abs(means[i] - expected[i]) < 0.06) for i in range(3)],
        [str(each.shape) + each.dtype.name for each in samples],
    )


@case
def percentile():
    x, percentile = data("x", 3, 2, 4), contrib.distributions.percentile
    return [
        percentile(x, 50),
        percentile(x, 50.0, -1),
        percentile(x, 30, [0, 2], "lower", True),
        percentile(x, 30, 0, "higher"),
    ]


@case
def heads():
    heads = [
        (contrib.estimator.multi_class_head(5), ids("labels", 3, 1)),
        (contrib.estimator.binary_classification_head(), tf.ones([3, 1])),
        (contrib.estimator.regression_head(label_dimension=2), tf.ones([3, 2])),
    ]
    return [
        head.create_loss({}, "train", data("x", 3, head.logits_dimension), labels).training_loss
        for head, labels in heads
    ]


@case
def slim_metric_learning():
    return contrib.losses.metric_learning.triplet_semihard_loss(tf.range(4) // 2, data("x", 4, 2))


@case
def image():
    image, x = contrib.image, data("x", 2, 5, 6, 1)
    turn = image.angles_to_projective_transforms(0.3, 5.0, 6.0)
    both = image.compose_transforms(turn, image.translations_to_projective_transforms([1, 2]))
    return (
        image.rotate(x, [0.4, -1.0], "BILINEAR"),
        image.translate(x[0], [1, -2]),
        image.transform(x[0, :, :, 0], both, output_shape=[3, 4]),
    )


@case
def summary():
    summary, step = contrib.summary, tf.train.create_global_step()
    writer = summary.create_file_writer("events")
    with writer.as_default(), summary.always_record_summaries():
        summary.scalar("loss", 2.5, step=step + 3)
        session = started()
        summary.initialize(session=session)
    session.run(summary.all_summary_ops())
    session.run(writer.flush())
    events = tf.train.summary_iterator(os.path.join("events", os.listdir("events")[0]))
    return [(e.step, value.tag, value.simple_value) for e in events for value in e.summary.value]


@case
def mirrored_strategy():
    return contrib.distribute.MirroredStrategy(["/cpu:0"]).num_replicas_in_sync


# Recording


def digest(value):
    """Text as it is, and an array as its shape with a few weighted sums."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return " ".join(x.decode() if isinstance(x, bytes) else str(x) for x in array.flat)
    flat = np.clip(array.astype(float).ravel(), -1e4, 1e4)
    sums = flat if flat.size < 3 else numbers("digest", 2, flat.size) @ flat
    return ["x".join(map(str, array.shape)), *(float(f"{x:.6g}") for x in sums)]


def start_of(variable):
    """The numbers and the kind of randomness from which a variable starts."""
    found, waiting = set(), [variable.initial_value.op]
    while waiting:
        op = waiting.pop()
        waiting += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
        if op.type == "Const":
            found.add(f"{np.mean(tf.make_ndarray(op.get_attr('value'))):.3g}")
        elif "Random" in op.type or "Normal" in op.type:
            found.add(op.type)
    return " ".join(sorted(found))


def record(function):
    results = nest.flatten(function())
    results = [each.stack() if isinstance(each, tf.TensorArray) else each for each in results]
    variables = [f"{v.op.name} {v.shape.as_list()} {start_of(v)}" for v in tf.global_variables()]
    tensors = {index: each for index, each in enumerate(results) if tf.is_tensor(each)}
    gradients = {}
    if tensors:
        floats = [each for each in tensors.values() if each.dtype.is_floating]
        trained = sorted(tf.trainable_variables(), key=lambda v: v.name)
        if floats and trained:
            found = tf.gradients([tf.sin(each) for each in floats], trained)
            pairs = ((v.op.name, found[index]) for index, v in enumerate(trained))
            gradients = {name: tf.convert_to_tensor(g) for name, g in pairs if g is not None}
        values, gradients = started().run((tensors, gradients))
        results = [values.get(index, each) for index, each in enumerate(results)]
    return {
        "variables": sorted(variables),
        "results": list(map(digest, results)),
        "gradients": {name: digest(value) for name, value in gradients.items()},
    }


def main(path, *only):
    path, found = os.path.abspath(path), {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, function in CASES.items():
            if not only or name.startswith(only):
                with tf.Graph().as_default():
                    try:
                        found[name] = record(function)
                    except Exception:
                        found[name] = {"error": traceback.format_exc()}
    lines = (json.dumps(k) + ":" + json.dumps(v, separators=",:") for k, v in found.items())
    with open(path, "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
