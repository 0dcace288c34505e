import keras
import pytest
import tensorflow as tf
from rich.console import Console

import monitrain as mt
from monitrain.diagnostics.summary import model_summary

v1 = tf.compat.v1


def lines(graph):
    console = Console(width=100, color_system=None)
    with console.capture() as captured:
        console.print(model_summary(graph))
    return [" ".join(line.split()) for line in captured.get().splitlines()[2:] if line.strip()]


def test_variables_totals_and_one_line_of_optimiser_state(graph):
    weight = v1.get_variable("w", [1000, 2])
    frozen = v1.get_variable("w/frozen", [2], trainable=False)
    v1.train.AdamOptimizer().minimize(tf.reduce_sum(weight * frozen), v1.train.create_global_step())
    assert lines(graph) == [
        "w [1000, 2] 2,000 trainable",
        "w/frozen [2] 2 frozen",
        "Total 2,002",
        "Trainable 2,000",
        "Not trainable 2",
        "Optimiser state (4 variables) 4,002",
    ]


def test_moving_averages_are_outside_the_total(graph):
    with v1.variable_scope("net"):
        v1.train.ExponentialMovingAverage(0.9, name="ema").apply([v1.get_variable("w", [3])])
    assert lines(graph) == [
        "net/w [3] 3 trainable",
        "Total 3",
        "Trainable 3",
        "Moving averages (1 variables) 3",
    ]


@pytest.mark.keras_3
def test_a_subclassed_keras_model(graph):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.BatchNormalization(center=False)
            self.dropout = keras.layers.Dropout(0.5)

        def call(self, x):
            return self.dropout(self.norm(x))

    mt.Model.from_keras(Net, loss="mse", optimizer="adam", metrics=["mae"])(input_shape=[3])
    assert lines(graph) == [
        "net/batch_normalization/gamma [3] 3 trainable",
        "net/batch_normalization/moving_mean [3] 3 statistics",
        "net/batch_normalization/moving_variance [3] 3 statistics",
        "Total 9",
        "Trainable 3",
        "Not trainable 6",
        "Optimiser state (3 variables) 7",
    ]


def test_a_long_list_is_folded_and_still_adds_up(graph):
    for index in range(100):
        tf.Variable([0.0, 0.0], name=f"w{index}")
    shown = lines(graph)
    assert len(shown) == 32
    assert shown[14:17] == [
        "w14 [2] 2 trainable",
        "... 71 more 142",
        "w86 [2] 2 trainable",
    ]
    assert shown[-2] == "Total 200"
