"""What hooks log, and what a build function summarises, reaches TensorBoard."""

import io
import wave

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import monitrain as mt
from tests.support import blobs, classifier, config


class Logs(mt.hooks.Hook):
    def __init__(self, values):
        super().__init__(every_steps=2)
        self.values = values

    def after_create_session(self, session, coord):
        self.run.log({"first": "before any step"})

    def after_run(self, run_context, run_values):
        self.run.log(self.values)


def shown(directory):
    """`{tag: (plugin, steps, last value)}`, as TensorBoard reads them."""
    events = EventAccumulator(str(directory / "train"))
    events.Reload()

    def read(tag):
        points, plugin = events.Tensors(tag), events.SummaryMetadata(tag).plugin_data.plugin_name
        return plugin, [point.step for point in points], tf.make_ndarray(points[-1].tensor_proto)

    return {tag: read(tag) for tag in events.Tags()["tensors"]}


def test_each_kind_of_media_arrives_whole(tmp_path):
    values = {
        "weights": np.array([1, 2, 3, np.nan]),
        "sample": "*not* <b>markup</b>",
        "faces": mt.Image(np.full((2, 3, 5, 1), 0.5)),
        "voice": mt.Audio(np.array([0, 0.5, -2]), 8000),
    }
    mt.Trainer(classifier, config(tmp_path, last_step=4), hooks=[Logs(values)]).train(blobs())
    found = shown(tmp_path)
    plugins = ["histograms", "text", "images", "audio"]
    assert [found[name][:2] for name in values] == [(plugin, [2, 4]) for plugin in plugins]
    assert (found["weights"][2][:, 2].sum(), found["weights/not_finite"][2]) == (3, 1)
    assert (found["sample"][2], found["first"][1]) == (b"    *not* <b>markup</b>", [0])
    assert [tf.io.decode_png(png).numpy().tolist() for png in found["faces"][2][2:]] == [
        [[[128]] * 5] * 3
    ] * 2
    with wave.open(io.BytesIO(found["voice"][2][0])) as clip:
        samples = np.frombuffer(clip.readframes(9), "<i2").tolist()
        assert (clip.getframerate(), samples) == (8000, [0, 16383, -32768])


def test_media_with_nowhere_to_go_are_named_once(caplog):
    mt.Trainer(classifier, config(last_step=4), hooks=[Logs({"w": [1, 2]})]).train(blobs())
    assert caplog.text.count("'w' is not a single number") == 1


@pytest.mark.parametrize("value", [None, {"a": 1}, [[1], [1, 2]], 1j])
def test_what_cannot_be_logged_is_an_error(value):
    with pytest.raises(mt.UsageError, match="'odd' cannot be logged"):
        mt.Trainer(classifier, config(last_step=2), hooks=[Logs({"odd": value})]).train(blobs())


def test_an_image_of_no_known_layout_is_refused():
    with pytest.raises(mt.UsageError, match=r"images\[\.\.\., None\]"):
        mt.Image(np.zeros((8, 28, 28)))


@pytest.mark.parametrize("wanted", [True, False])
def test_tf2_summaries_in_a_build_function_are_recorded_unless_left_out(tmp_path, wanted):
    def build():
        model = classifier()
        tf.summary.scalar("rows", tf.shape(model.inputs["x"])[0])
        tf.summary.histogram("logits", model.outputs["logits"], step=0)
        tf.summary.image("pixels", tf.ones([1, 2, 2, 1]))
        return model

    options = config(tmp_path, last_step=4, log_every_steps=2, graph_summaries=wanted)
    mt.Trainer(build, options).train(blobs())
    found = shown(tmp_path)
    assert {"rows", "logits", "pixels", "loss"} & found.keys() == (
        {"rows", "logits", "pixels", "loss"} if wanted else {"loss"}
    )
    assert not wanted or found["rows"] == ("scalars", [2, 4], 16)
