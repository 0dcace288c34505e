import dataclasses
import time

import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Sees, counter

v1 = tf.compat.v1


def train(host, hooks, net, steps, **options):
    with host([mt.hooks.StopAtStepHook(last_step=steps), *hooks], **options) as sess:
        while not sess.should_stop():
            sess.run(net.train_op, {net.x: 1.0})


def test_a_schedule_and_declared_fetches_work_in_any_session(graph, host):
    net = counter()
    hook = Sees(every_steps=3, fetches={"twice": net.x * 2})
    train(host, [hook], net, 10)
    assert hook.seen == [(step, {"twice": 2.0}) for step in (3, 6, 9)]


def test_a_run_that_is_no_step_does_not_wake_a_scheduled_hook(graph, host):
    net = counter()
    hook = Sees(every_steps=2, fetches=net.x + 0)
    with host([hook]) as sess:
        for _ in range(4):
            sess.run(net.train_op, {net.x: 1.0})
            sess.run(net.step)
    assert hook.steps == [2, 4]


def test_a_timed_hook_fires_on_the_first_step_after_its_time(graph, host):
    net = counter()
    hook, never = Sees(every_secs=0.05), Sees(every_secs=3600)
    with host([hook, never]) as sess:
        time.sleep(0.06)
        sess.run(net.train_op, {net.x: 1.0})
    assert (hook.steps, never.steps) == ([1], [])


def test_subclasses_may_be_dataclasses_use_mixins_and_call_super(graph, host):
    calls = []

    class Mixin:
        def end(self, session):
            calls.append("end")

    @dataclasses.dataclass(frozen=True)
    class Parent(mt.hooks.Hook):
        every_steps: int = 2

        def before_run(self, run_context):
            calls.append(self.run.step)
            return super().before_run(run_context)

    class Middle(Parent):
        pass

    class Child(Middle, Mixin):
        def before_run(self, run_context):
            return super().before_run(run_context)

    class Mixed(Mixin, Child.__base__):
        pass

    train(host, [Child(), Mixed(every_steps=100)], counter(), 4)
    assert calls == [1, 3, "end"]


def test_one_hook_serves_one_session_after_another(graph, host):
    net, hook = counter(), Sees(every_steps=2)
    for each in (host, lambda hooks: v1.train.MonitoredTrainingSession(hooks=hooks), host):
        train(each, [hook], net, 5)
        assert hook.steps == [2, 4]


def test_on_exception_takes_the_place_of_end(graph, host):
    told = []

    class Told(mt.hooks.Hook):
        def end(self, session):
            told.append("end")

        def on_exception(self, error):
            told.append(error)

    counter()
    error = KeyError("mine")
    with pytest.raises(KeyError), host([Told()]):
        raise error
    assert told == [error]


def test_state_is_saved_and_restored(graph, host, tmp_path):
    class Counts(mt.hooks.Hook):
        count = 0

        def after_run(self, run_context, run_values):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    net = counter()
    for last in (3, 5):
        hook = Counts()
        train(host, [mt.hooks.CheckpointSaverHook(tmp_path, save_steps=100), hook], net, last)
        assert hook.count == last


def test_a_finished_job_takes_no_step_in_any_session(graph, host):
    net = counter()
    with host([mt.hooks.StopAtStepHook(last_step=0)]) as sess:
        assert sess.run(net.step) == 0
        assert sess.should_stop()


def test_feed_hook_feeds_values_functions_and_defaults(graph, host):
    net = counter()
    a, b = v1.placeholder(tf.float32, (), name="a"), v1.placeholder(tf.float32, (), name="b")
    total = a + b
    hooks = [
        mt.hooks.FeedHook({net.x: 1.0, a: lambda step: 10.0 * step}),
        mt.hooks.FeedHook({b: 0.5}, default=True),
    ]
    with host(hooks) as sess:
        assert sess.run([total, net.train_op])[0] == 0.5
        assert sess.run([total, net.train_op], {"b:0": 2.0})[0] == 12.0


@pytest.mark.parametrize("every_steps", [0, -1, 1.5, "10"])
def test_a_bad_interval_is_refused_where_it_is_given(every_steps):
    with pytest.raises(mt.UsageError, match="every_steps"):
        mt.hooks.Hook(every_steps=every_steps)


def test_a_hook_class_in_place_of_an_instance_is_named(graph):
    with pytest.raises(mt.UsageError, match=r"instances.*Sees"):
        mt.MonitoredTrainingSession(hooks=[Sees])


def test_a_subclass_may_use_the_attribute_names_that_come_naturally(graph, host):
    net = counter()
    names = ("schedule", "label", "feed_dict", "logs", "name", "_schedule", "default", "step")
    hook = Sees(every_steps=2)
    vars(hook).update(dict.fromkeys(names, net.x))
    train(host, [hook], net, 4)
    assert hook.steps == [2, 4]
    assert all(getattr(hook, name) is net.x for name in names)
