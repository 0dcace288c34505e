import numpy as np
import pytest
import tensorflow as tf

from monitrain.builtin import DIGITS_EPOCHS, cnn, load_data, mlp
from monitrain.data import open_source
from monitrain.errors import UsageError

v1 = tf.compat.v1


@pytest.fixture
def session(graph):
    with v1.Session() as fresh:
        yield fresh


@pytest.mark.parametrize(
    ("build", "epochs", "seed"), [(mlp, DIGITS_EPOCHS, 0), (mlp, DIGITS_EPOCHS, 1), (cnn, 10, 0)]
)
def test_defaults_reach_96_percent_on_the_digits(session, build, epochs, seed):
    train, test = load_data("digits")
    v1.set_random_seed(seed)
    model = build((8, 8), 10)
    x, y = model.inputs.values()
    session.run(v1.global_variables_initializer())
    source = open_source(train, batch_size=64, shuffle=True, seed=seed, epochs=epochs)
    for batch in source.peek(source.total_batches):
        session.run(model.train_op, {x: batch["x"], y: batch["y"], model.training: True})
    assert session.run(model.metrics["accuracy"], {x: test["x"], y: test["y"]}) >= 0.96


@pytest.mark.parametrize("build", [mlp, cnn])
@pytest.mark.parametrize("shape", [(1, 1), (64,), (16, 17), (28, 28, 3)])
def test_outputs_for_any_image_and_dropout_only_in_training(session, build, shape):
    v1.set_random_seed(0)
    model = build(shape, 3, dropout=0.5)
    session.run(v1.global_variables_initializer())
    feed = {model.inputs["x"]: np.ones((2, *shape))}
    outputs = session.run(model.outputs, feed)
    assert outputs["classes"].tolist() == outputs["probabilities"].argmax(1).tolist()
    assert outputs["logits"].shape == (2, 3)
    assert (session.run(model.outputs["logits"], feed) == outputs["logits"]).all()
    dropped = session.run(model.outputs["logits"], feed | {model.training: True})
    assert (dropped != outputs["logits"]).any()


@pytest.mark.parametrize(
    ("shape", "parameters", "message"),
    [
        ((13,), {}, r"needs images.*\(13,\)"),
        ((8, 8), {"hidden": 0}, "hidden=0"),
        ((8, 8), {"dropout": 1.0}, "dropout=1.0"),
        ((8, 8), {"learning_rate": -1}, "learning_rate=-1"),
    ],
)
def test_bad_parameters_are_named(graph, shape, parameters, message):
    with pytest.raises(UsageError, match=message):
        cnn(shape, 10, **parameters)
