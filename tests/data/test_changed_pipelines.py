"""A resume uses a saved iterator only with the pipeline, and the data, that it came from."""

import contextlib
import logging

import numpy as np
import pytest
import tensorflow as tf

from tests.data.helpers import bound, drain, stored

Dataset = tf.data.Dataset


def captured(k, file):
    factor = tf.constant(k, tf.int64)
    return Dataset.range(8).map(lambda n: n * factor)


def looked_up(k, file):
    pairs = tf.lookup.KeyValueTensorInitializer(np.arange(8), np.arange(8) * k)
    table = tf.lookup.StaticHashTable(pairs, -1)
    return Dataset.range(8).map(lambda n: table.lookup(n))


def lines(k, file):
    text = "".join(f"{n * k}\n" for n in range(8))
    if not file.exists() or file.read_text() != text:
        file.write_text(text)
    return tf.data.TextLineDataset(str(file)).map(tf.strings.to_number)


def listed(k, file):
    lines(k, file)
    files = Dataset.list_files(str(file.parent / "*.txt"), shuffle=False)
    return files.interleave(tf.data.TextLineDataset).map(tf.strings.to_number)


def python(k, file):
    return Dataset.range(8).map(
        lambda n: tf.ensure_shape(tf.numpy_function(lambda n: n * k, [n], tf.int64), [])
    )


PIPELINES = {
    "values": lambda k, file: Dataset.from_tensor_slices({"x": np.arange(8) * k}),
    "function": lambda k, file: Dataset.range(8).map(lambda n: n * k),
    "zipped": lambda k, file: Dataset.zip(Dataset.range(0, 8 * k, k), Dataset.range(8)),
    **{each.__name__: each for each in (captured, looked_up, lines, listed, python)},
}


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_only_an_unchanged_pipeline_takes_up_the_saved_state(name, in_graph, tmp_path, caplog):
    def source(k):
        with tf.Graph().as_default() if in_graph else contextlib.nullcontext():
            rows = PIPELINES[name](k, tmp_path / "numbers.txt")
            return bound(rows.cache().shuffle(8, seed=0).batch(2), epochs=3)

    def rest(k, state):
        caplog.clear()
        resumed = source(k)
        resumed.load_state_dict(state)
        return drain(resumed)

    caplog.set_level(logging.INFO, "monitrain")
    first = source(1)
    first.advance(5)
    first.peek(2)
    state, expected = stored(first.state_dict()), drain(first)
    assert rest(1, state) == expected
    assert ("Reading past" in caplog.text) == (name == "python")
    assert "has changed" not in caplog.text
    assert rest(100, state) == (np.array(expected) * 100).tolist()
    if name == "values":
        del state["pipeline"]  # As in format 1.
        assert rest(100, state) == (np.array(expected) * 100).tolist()
