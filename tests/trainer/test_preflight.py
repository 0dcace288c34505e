"""A mistake that would surface late surfaces at step 0."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Asks, Sees, blobs, classifier, config

v1 = tf.compat.v1
DATA = blobs(100)


def changed(**parts):
    """A build function for the classifier with some parts replaced by functions of it."""

    def build():
        model = classifier()
        return dataclasses.replace(model, **{name: make(model) for name, make in parts.items()})

    return build


def unfed(name):
    return v1.placeholder(tf.float32, (), name=name)


def refused(trainer, error, match, *data):
    for call in (trainer.check, trainer.train):
        with pytest.raises(error, match=match):
            call(*data)
    assert not trainer.config.run_dir or not tf.io.gfile.glob(f"{trainer.config.run_dir}/*")


@pytest.mark.parametrize(
    ("data", "match"),
    [
        ({"x": DATA["x"], "y": DATA["y"][:99]}, "99"),
        ({"x": DATA["x"][:0], "y": DATA["y"][:0]}, "empty|no examples"),
        ([], "empty|no batches"),
        ({"x": DATA["x"]}, "no 'y'"),
        ({"x": DATA["x"], "yy": DATA["y"]}, "Did you mean 'y'.*x, y"),
        ({"x": DATA["x"][:, :3], "y": DATA["y"]}, r"x:0.*\[\?, 4\]"),
        (None, "x:0"),
    ],
)
def test_bad_data_is_named(tmp_path, data, match):
    refused(mt.Trainer(classifier, config(tmp_path)), mt.MonitrainError, f"(?s){match}", data)


def test_a_misspelt_parameter_is_named():
    trainer = mt.Trainer(classifier, config(), params={"hiden": 3})
    refused(trainer, mt.UsageError, "Did you mean 'hidden'", DATA)


def test_training_evaluation_and_a_late_hook_are_reported_together(tmp_path):
    build = changed(
        metrics=lambda model: {},
        train_metrics=lambda model: {},
        train_loss=lambda model: model.loss * unfed("for_training"),
        loss=lambda model: model.loss * unfed("for_evaluation"),
        hooks=lambda model: [Sees(every_steps=5000, fetches=unfed("for_the_hook") + 1)],
    )
    match = r"(?s)for_training.*for_the_hook.*Sees.*for_evaluation.*eval_feeds"
    refused(mt.Trainer(build, config(tmp_path)), mt.MissingFeedError, match, DATA, DATA)


def test_a_late_hooks_need_shows_at_step_0_beside_a_plain_hook():
    late = changed(hooks=lambda model: [Asks(), Sees(every_steps=5000, fetches=unfed("late") + 1)])
    trainer = mt.Trainer(late, config())
    assert "Unless Asks feeds" in str(trainer.check(DATA))
    with pytest.raises(mt.MissingFeedError, match="late:0"):
        trainer.train(DATA)
    assert trainer.variables()["global_step"] == 0


def test_what_a_plain_hook_feeds_is_no_false_alarm():
    def build():
        rate = unfed("rate")
        return dataclasses.replace(classifier(rate), hooks=[Asks(None, {rate: 0.1})])

    trainer = mt.Trainer(build, config())
    assert "Asks must see every step" in trainer.check(DATA).plan.reason
    assert trainer.train(DATA).step == 7


def test_one_corrupt_label_deep_in_the_data_is_found(tmp_path):
    labels = DATA["y"].astype(np.float64)
    labels[90] = 1.5
    trainer = mt.Trainer(classifier, config(tmp_path))
    refused(trainer, mt.FeedValueError, r"1\.5", {**DATA, "y": labels})


def test_feed_rules_see_all_the_data_first(tmp_path):
    def known_labels(feeds):
        return "labels must be below 3" if feeds["y"].max() >= 3 else None

    trainer = mt.Trainer(classifier, config(tmp_path), feed_rules=[known_labels])
    refused(trainer, mt.FeedValueError, "below 3", {**DATA, "y": np.append(DATA["y"][1:], 3)})


def test_an_uneven_last_batch_that_a_fixed_shape_would_refuse(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [16, 4], name="x")
        return mt.Model(inputs={"x": x}, train_op=tf.Variable(0.0).assign_add(tf.reduce_sum(x)))

    refused(mt.Trainer(build, config(tmp_path)), mt.FeedValueError, "x:0", {"x": DATA["x"]})
    assert mt.Trainer(build, config()).train({"x": DATA["x"][:96]}).step == 6


def test_two_optimisers_that_both_advance_the_step():
    def both(model):
        second = v1.train.GradientDescentOptimizer(0.1)
        return [model.train_op, second.minimize(model.loss, v1.train.get_global_step())]

    refused(mt.Trainer(changed(train_op=both), config()), mt.UsageError, "2 times", DATA)


def test_an_evaluation_is_tried_before_training():
    bad = {"x": DATA["x"], "y": DATA["y"] + 3}
    trainer = mt.Trainer(classifier, config())
    refused(trainer, tf.errors.InvalidArgumentError, "label", DATA, bad)


def test_check_writes_nothing_and_takes_no_batch_from_a_generator(tmp_path):
    trainer = mt.Trainer(classifier, config(tmp_path / "run"))
    generator, evaluation = (DATA for _ in range(5)), (DATA for _ in range(2))
    assert "not be exact" in str(trainer.check(generator, evaluation))
    assert not list(tmp_path.iterdir())
    assert trainer.train(generator, evaluation).step == 5


def test_an_evaluation_that_would_never_end_is_refused():
    endless = tf.data.Dataset.from_tensor_slices(DATA).batch(10).repeat()
    trainer = mt.Trainer(classifier, config())
    refused(trainer, mt.UsageError, "for ever", DATA, endless)
    assert trainer.evaluate(endless, max_batches=10) == pytest.approx(trainer.evaluate(DATA))
