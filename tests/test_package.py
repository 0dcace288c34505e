import dataclasses
import pathlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from monitrain.schedule import Schedule
from tests.support import ROOT, start_python


def test_importing_changes_nothing():
    code = """
        import os, sys
        from absl import flags
        before = dict(os.environ), set(flags.FLAGS)
        import monitrain as mt
        mt.Config(), mt.FeedError, mt.flags
        print("tensorflow" in sys.modules, before == (dict(os.environ), set(flags.FLAGS)))
        for name in dir(mt):
            getattr(mt, name)
        print(sys.modules["tensorflow"].executing_eagerly())
    """
    assert start_python(code).communicate()[0].split() == ["False", "True", "True"]


def test_only_one_package_imports_tensorflows_private_modules():
    for path in (ROOT / "monitrain").rglob("*.py"):
        private = re.search(r"(from|import) tensorflow\.python", path.read_text())
        assert not private or {"_tf", "tf1"} & set(path.parts), path


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 0},
        {"batch_size": None},
        {"last_step": 1.5},
        {"epochs": True},
        {"seed": -1},
        {"shuffle": "no"},
        {"run_dir": ""},
        {"save_every_secs": float("nan")},
    ],
)
def test_a_bad_option_is_quoted(option):
    ((name, value),) = option.items()
    with pytest.raises(mt.UsageError, match=re.escape(f"{name}={value!r}")):
        mt.Config(**option)


def test_options_are_made_plain():
    config = mt.Config(run_dir=pathlib.Path("a"), last_step=1e3, warm_start="b", freeze="body/")
    assert config == mt.Config(
        run_dir="a", last_step=1000, warm_start=mt.WarmStart("b"), freeze=["body/"]
    )
    assert dataclasses.replace(config, seed=1).warm_start == config.warm_start


@given(st.integers(1, 9), st.integers(0, 30), st.integers(0, 60))
def test_a_schedule_falls_on_the_same_steps_wherever_it_starts(every, start, extra):
    schedule, fired = Schedule(every), []
    schedule.restart(start)
    schedule.also_at(extra)
    for step in range(start + 1, 60):
        if schedule.due(step):
            fired.append(step)
            schedule.restart(step)
    assert fired == [step for step in range(start + 1, 60) if step % every == 0 or step == extra]


def test_processes_forked_after_the_imports_draw_their_own_random_numbers():
    code = """
        import os
        import tensorflow as tf
        import monitrain.cli.train, monitrain.sweeps.worker, monitrain.trainer.tasks
        for _ in range(2):
            if not os.fork():
                with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                    print(session.run(tf.random.uniform([], dtype=tf.float64)), flush=True)
                os._exit(0)
            os.wait()
    """
    assert len(set(start_python(code).communicate()[0].split())) == 2
