"""Programs that own their loop."""

import os

import numpy as np
import tensorflow as tf
from parts import SEQUENCES, X, Y, minimize, network, seeded, steps, variables
from tensorflow.python import pywrap_tensorflow
from tensorflow.python.layers.core import Dense
from tensorflow.python.ops import rnn_cell_impl

OLD_CHECKPOINT = os.path.join(os.path.dirname(__file__), os.pardir, "checkpoint_1_15")


def plain_session(directory):
    x = tf.placeholder(tf.float32, [None, 4])
    loss, train_op = minimize(network(x))
    with tf.Session() as session:
        tf.global_variables_initializer().run()
        losses = steps(session, loss, train_op, {x: X})
        added_later = (loss * 2).eval({x: X})
        path = tf.train.Saver().save(session, directory + "/model")
    saved = sorted(pywrap_tensorflow.NewCheckpointReader(path).get_variable_to_shape_map())
    return {"losses": [*losses, added_later], "variables": variables(), "saved": saved}


def interactive_session(directory):
    loss, train_op = minimize(network(tf.constant(X)))
    session = tf.InteractiveSession()
    tf.global_variables_initializer().run()
    train_op.run()
    result = loss.eval()
    session.close()
    return result


def supervisor(directory):
    losses = []
    for _ in range(2):
        with tf.Graph().as_default():
            rows = tf.train.slice_input_producer([X, Y], shuffle=False)
            x, y = tf.train.batch(rows, 4)
            loss, train_op = minimize(network(x), y)
            manager = tf.train.Supervisor(logdir=directory, save_model_secs=0)
            with manager.managed_session() as session:
                losses += steps(session, loss, train_op)
                manager.saver.save(session, manager.save_path, manager.global_step)
    return {"losses": losses, "last": os.path.basename(tf.train.latest_checkpoint(directory))}


def monitored(directory):
    losses = []
    for last_step in (3, 5):
        with tf.Graph().as_default():
            x = tf.placeholder(tf.float32, [None, 4])
            loss, train_op = minimize(network(x))
            hooks = [tf.train.StopAtStepHook(last_step=last_step)]
            with tf.train.MonitoredTrainingSession(
                checkpoint_dir=directory, hooks=hooks
            ) as session:
                while not session.should_stop():
                    losses.append(session.run([loss, train_op], {x: X})[0])
    return {"losses": losses, "last": os.path.basename(tf.train.latest_checkpoint(directory))}


def monitored_session(directory):
    batch = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).make_one_shot_iterator().get_next()
    loss, train_op = minimize(network(batch[0]), batch[1])
    losses = []
    with tf.train.MonitoredSession() as session:
        while not session.should_stop():
            losses.append(session.run([loss, train_op])[0])
    return losses


def _recurrent_model():
    cells = tf.nn.rnn_cell
    with seeded():
        stack = cells.MultiRNNCell([cells.BasicLSTMCell(3), rnn_cell_impl.GRUCell(3)])
        outputs, _ = tf.nn.dynamic_rnn(stack, tf.constant(SEQUENCES), dtype=tf.float32)
        forward = cells.DropoutWrapper(cells.LSTMCell(3, use_peepholes=True, num_proj=2))
        outputs, _ = tf.nn.bidirectional_dynamic_rnn(
            forward, cells.BasicRNNCell(2), outputs, Y + 3, dtype=tf.float32
        )
        logits = Dense(3)(tf.concat(outputs, 2)[:, 2])
    start = tf.keras.initializers.glorot_uniform(seed=3)
    lstm = tf.keras.layers.LSTM(3, kernel_initializer=start, recurrent_initializer=start)
    return minimize(logits + lstm(tf.constant(SEQUENCES)))


def recurrent(directory):
    loss, train_op = _recurrent_model()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        losses = steps(session, loss, train_op)
        if not os.path.exists(OLD_CHECKPOINT):
            saver = tf.train.Saver(save_relative_paths=True)
            saver.save(session, OLD_CHECKPOINT + "/model", write_meta_graph=False)
    return {"losses": losses, "variables": variables()}


def old_checkpoint(directory):
    loss, train_op = _recurrent_model()
    with tf.Session() as session:
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(OLD_CHECKPOINT))
        return [*steps(session, loss, train_op), session.run(tf.train.get_global_step())]


def keras_fit(directory):
    layers, start = tf.keras.layers, tf.keras.initializers.glorot_uniform(seed=3)
    gru = layers.GRU(3, kernel_initializer=start, recurrent_initializer=start)
    model = tf.keras.Sequential(
        [
            layers.Bidirectional(gru, input_shape=(5, 4)),
            layers.BatchNormalization(),
            layers.Dense(3, "softmax", kernel_initializer=start),
        ]
    )
    model.compile(tf.keras.optimizers.Adam(lr=0.05), "sparse_categorical_crossentropy", ["acc"])
    history = model.fit(SEQUENCES, Y, epochs=3, shuffle=False, verbose=0).history
    model.save(directory + "/model.h5")
    return {
        "history": history,
        "classes": model.predict_classes(SEQUENCES),
        "variables": variables(),
    }


def layer_names(directory):
    layers, sequences = tf.keras.layers, tf.constant(SEQUENCES)
    images = tf.zeros([2, 8, 8, 3])
    for _ in range(2):
        layers.RNN([layers.LSTMCell(2), layers.GRUCell(2)])(sequences)
        layers.SimpleRNN(2).apply(sequences)
        layers.TimeDistributed(layers.Dense(2))(sequences)
        layers.ConvLSTM2D(2, 3)(images[None])
        layers.Embedding(3, 2)(tf.constant(Y))
        layers.LayerNormalization()(sequences)
        layers.PReLU()(layers.DepthwiseConv2D(3)(layers.Conv2D(2, 3)(images)))
        tf.layers.conv2d_transpose(tf.layers.separable_conv2d(images, 2, 3), 2, 3)
        tf.layers.Conv1D(2, 3).apply(sequences)
        tf.layers.batch_normalization(images, renorm=True)
    with tf.variable_scope("unrolled"):
        cell = tf.nn.rnn_cell.ResidualWrapper(tf.nn.rnn_cell.LSTMCell(4))
        tf.nn.static_rnn(cell, tf.unstack(sequences, axis=1), dtype=tf.float32)
    tf.train.ExponentialMovingAverage(0.9, zero_debias=True).apply([tf.reduce_sum(images)])
    return variables()


def optimizers(directory):
    train = tf.train
    kinds = [
        train.AdadeltaOptimizer,
        train.AdagradOptimizer,
        train.AdamOptimizer,
        train.FtrlOptimizer,
        train.RMSPropOptimizer,
        lambda rate: train.MomentumOptimizer(rate, 0.9, use_nesterov=True),
        tf.keras.optimizers.Adagrad,
        tf.keras.optimizers.RMSprop,
    ]
    tables, updates = [], []
    for kind in kinds:
        tables.append(tf.Variable(X))
        loss = tf.reduce_sum(tf.nn.embedding_lookup(tables[-1], Y) ** 2)
        if hasattr(kind, "get_updates"):
            tables[-1] = tf.Variable(X, use_resource=True)
            updates.append(kind(0.1).get_updates(tf.reduce_sum(tables[-1] ** 2), tables[-1:]))
        else:
            updates.append(kind(0.1).minimize(loss))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(updates)
        session.run(updates)
        return {"sums": np.abs(session.run(tables)).sum((1, 2)), "variables": variables()}


PROGRAMS = [
    plain_session,
    interactive_session,
    supervisor,
    monitored,
    monitored_session,
    recurrent,
    old_checkpoint,
    keras_fit,
    layer_names,
    optimizers,
]
