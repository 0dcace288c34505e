"""An evaluated metric has the value that it would have with all the data in one batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from tests.support import config
from tests.trainer.test_evaluation import with_v1_control_flow

v1 = tf.compat.v1
total, mean, Reduction = tf.reduce_sum, tf.reduce_mean, v1.losses.Reduction


def forms(x, m):
    """Ways to write a metric of the values `x` and the weights `m`, both [batch, time]."""
    masked, count, rows = total(x * m), total(m), tf.cast(tf.shape(x)[0], tf.float32)
    selected = tf.boolean_mask(x, m > 0)
    decay = 0.1 * tf.nn.l2_loss(v1.get_variable("w", initializer=[1.0, 2.0]))
    guarded = (count > 0, lambda: total(x * m) / count, lambda: 0.0)
    return {
        "mean": mean(x),
        "losses": v1.losses.mean_squared_error(x, 0 * x, weights=m),
        "losses by weight": v1.losses.compute_weighted_loss(x, m, reduction=Reduction.MEAN),
        "losses by row": v1.losses.absolute_difference(x, 0 * x, weights=m[:, :1]),
        "quotient": masked / count,
        "no nan": tf.math.divide_no_nan(masked, count),
        "epsilon": masked / (count + 1e-5),
        "at least one": masked / tf.maximum(count, 1.0),
        "means": mean(x * m) / mean(m),
        "nested sums": total(total(x * m, 1)) / total(total(m, 1)),
        "tokens": masked / tf.cast(tf.math.count_nonzero(m), tf.float32),
        "selected": mean(selected),
        "selected by size": total(selected) / tf.cast(tf.size(selected), tf.float32),
        "normalised mask": mean(x * (m / mean(m))),
        "shares": total(x * m / count),
        "by time step": total(total(x * m, 0) / (total(m, 0) + 1e-12)),
        "by rows": masked / rows,
        "first axis first": mean(mean(x, 0)),
        "perplexity": tf.exp(masked / count),
        "root": tf.sqrt(mean(x**2)),
        "largest": tf.reduce_max(x * m),
        "regularised": tf.add_n([masked / count, 2 * mean(x), decay]),
        "stacked": mean([masked / count, mean(x)]),
        "where": tf.where(count > 0, masked / count, 0.0),
        "cond": tf.cond(*guarded),
        "v1 cond": with_v1_control_flow(tf.cond)(*guarded),
        "guarded selection": tf.cond(count > 0, lambda: mean(x[m > 0]), lambda: 0.0),
        "decided by no data": tf.cond(decay > 0, lambda: tf.sin(decay), lambda: 0.0) + mean(x),
        "dot": tf.einsum("bt,bt->", x, m) / count,
        "tensordot": tf.tensordot(x, m, 2) / count,
        "function": tf.function(lambda x, m: total(x * m) / total(m), autograph=False)(x, m),
    }


def model_of(make_metrics, shape=(None, 3)):
    def build():
        x, m = (v1.placeholder(tf.float32, shape, name=name) for name in "xm")
        return mt.Model(inputs={"x": x, "m": m}, train_op=tf.no_op(), metrics=make_metrics(x, m))

    return build


def weighted(rows, seed):
    rng = np.random.default_rng(seed)
    m = rng.integers(0, 3, (rows, 3)) * (rng.random((rows, 1)) < 0.6)  # Some batches are empty.
    m[0] = 1
    return {"x": rng.random((rows, 3), np.float32), "m": m.astype(np.float32)}


def in_batches(data, size):
    starts = range(0, len(data["x"]), size)
    return [{name: column[i : i + size] for name, column in data.items()} for i in starts]


@pytest.fixture(scope="module", params=[(None, 3), (None, None), None, (2, 3)], ids=str)
def shaped(request):
    """A Trainer for inputs of one shape, and the metrics of one batch from a plain session."""
    shape = request.param
    unclear = {"by time step"} if shape in ((None, None), None) else set()
    unclear |= {"by rows"} if shape == (2, 3) else set()

    def metrics(x, m):
        if shape is None:
            x, m = (tf.reshape(each, [-1, 3]) for each in (x, m))
        return {name: metric for name, metric in forms(x, m).items() if name not in unclear}

    with tf.Graph().as_default():
        wanted = {k: v for k, v in model_of(forms)().metrics.items() if k not in unclear}
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    trainer = mt.Trainer(model_of(metrics, shape), config())
    yield shape, trainer, lambda data: session.run(wanted, {f"{k}:0": data[k] for k in data})
    session.close()


@given(pairs=st.integers(1, 8), size=st.integers(1, 7), seed=st.integers(0, 99))
def test_no_form_depends_on_the_batch_size(shaped, caplog, pairs, size, seed):
    shape, trainer, in_one_batch = shaped
    data = weighted(2 * pairs, seed)
    expected = {name: np.mean(value) for name, value in in_one_batch(data).items()}
    found = trainer.evaluate(in_batches(data, 2 if shape == (2, 3) else size))
    assert found == pytest.approx(expected, rel=1e-4)
    assert "batch size" not in caplog.text


@pytest.mark.keras_3
def test_a_keras_mask_counts_the_tokens_of_the_whole_data():
    def network():
        embedding = keras.layers.Embedding(5, 2, mask_zero=True)
        return keras.Sequential(
            [keras.Input((3,), dtype="int32"), embedding, keras.layers.Dense(1)]
        )

    x = np.array([[1, 0, 0]] * 4 + [[2, 3, 4]] * 3, np.int32)
    data = {"x": x, "y": 3 * (x[..., None] == 1).astype(np.float32)}
    trainer = mt.Trainer(mt.Model.from_keras(network, loss="mse", optimizer="sgd"), config())
    errors = (next(iter(trainer.predict(data).values())) - data["y"]) ** 2
    assert trainer.evaluate(in_batches(data, 2))["loss"] == pytest.approx(errors[x > 0].mean())


def test_a_sum_over_a_fixed_batch_is_a_mean(caplog):
    def metrics(x, m):
        return {"cost": total(x) / 2, "perplexity": tf.exp(total(x) / 6)}

    data = weighted(6, 0)
    found = mt.Trainer(model_of(metrics, (2, 3)), config(batch_size=2)).evaluate(data)
    average = data["x"].mean()
    assert found == pytest.approx({"cost": 3 * average, "perplexity": np.exp(average)})
    assert not caplog.text


@pytest.mark.parametrize(
    ("metric", "reason"),
    [
        (total, "a total for one batch"),
        (lambda x: mean((x - mean(x)) ** 2), "depend on the rest of its batch"),
        (
            lambda x: tf.ensure_shape(tf.numpy_function(np.median, [x], tf.float32), ()),
            "not known how",
        ),
    ],
)
def test_what_cannot_be_known_is_averaged_by_batch_and_named(metric, reason, caplog):
    trainer, data = mt.Trainer(model_of(lambda x, m: {"odd": metric(x)}), config()), weighted(4, 0)
    first, second = (trainer.evaluate([batch])["odd"] for batch in in_batches(data, 2))
    assert not caplog.text
    assert trainer.evaluate(in_batches(data, 2))["odd"] == pytest.approx((first + second) / 2)
    assert reason in caplog.text
    assert any("'odd'" in note and reason in note for note in trainer.check(data, data).notes)
