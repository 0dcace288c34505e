import numpy as np
import pytest
import tensorflow as tf

from monitrain.errors import DivergedError
from tests.checkpoints.runs import LARGE, running, steps, v1


def put(run, name, value):
    (variable,) = (v for v in v1.global_variables() if v.op.name == name)
    run.session.run(variable.assign(tf.fill(variable.shape, tf.cast(value, variable.dtype))))


@pytest.mark.parametrize("size", [3, LARGE])
def test_diverged_weights_never_replace_good_ones(tmp_path, size):
    with running(tmp_path, keep=1, size=size) as run:
        run.save(0, value=3e38)  # Finite, though the sum is not.
        for step, value in [(0, np.inf), (1, np.nan), (2, -np.inf)]:
            with pytest.raises(DivergedError, match=f"step {step} .* in w"):
                run.save(step, value=value)
            assert run.checkpointer.diverged(run.session) == ["w"]
        assert (run.restore().step, run.value) == (0, np.float32(3e38))


def test_optimiser_state_statistics_and_every_float_type_are_watched(tmp_path):
    def also():
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(v1.trainable_variables()[0]))
        v1.get_variable("bn/moving_variance", [2], trainable=False)
        for dtype in (tf.float16, tf.bfloat16, tf.complex64):
            tf.Variable(tf.zeros([2], dtype), name=dtype.name)

    names = ["bfloat16", "bn/moving_variance", "complex64", "float16", "w/Adam_1"]
    with running(tmp_path, also=also) as run:
        assert run.checkpointer.diverged(run.session) == []
        for name in names:
            put(run, name, np.inf)
        assert run.checkpointer.diverged(run.session) == names
        with pytest.raises(DivergedError, match=", ".join(names)):
            run.save(1)


def test_deliberate_infinities_are_no_alarm(tmp_path):
    def also():
        tf.Variable(tf.random.normal([2]) + tf.constant([0.0, -np.inf]), name="transitions")
        tf.Variable([np.nan, 1.0], name="gaps")
        tf.Variable(0.0, trainable=False, name="best_loss")

    with running(tmp_path, also=also) as run:
        for step, value in enumerate([np.inf, np.nan], 1):
            put(run, "best_loss", value)
            run.save(step)
        put(run, "transitions", np.nan)
        assert run.checkpointer.diverged(run.session) == ["transitions"]
    assert steps(tmp_path) == [1, 2]


def test_infinities_loaded_before_step_0_stay_excused_after_a_resume(tmp_path):
    with running(tmp_path) as run:
        with pytest.raises(DivergedError):
            run.save(0, value=np.nan)
        run.save(0, value=-np.inf)
    with running(tmp_path) as run:
        run.restore()
        run.save(1, value=-np.inf)
        with pytest.raises(DivergedError):
            run.save(2, value=np.inf)
