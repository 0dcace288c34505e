"""The passes and the flags about speed reach every session of a program under `monitrain run`."""

import json
import platform

import pytest

from tests.tf1.running import run, write

# Each way in runs local response normalisation, which has a pass, and says whether that was used.
WAYS = """
    import json, os, numpy as np, tensorflow as tf
    from monitrain.compiler.passes.forms.lrn import BandedLrn

    used, rewrite, found = [], BandedLrn.rewrite, {}
    BandedLrn.rewrite = lambda *args: used.append(1) or rewrite(*args)
    images = np.random.RandomState(0).rand(16, 24, 24, 64).astype("float32")

    def note(way, total):
        found[way] = [bool(used), float(total)]
        used.clear()

    def totals(x):
        return tf.reduce_sum(tf.nn.lrn(x, 4), [1, 2, 3])

    def model(features, labels, mode):
        made = totals(features)
        step = tf.assign_add(tf.train.get_global_step(), 1)
        return tf.estimator.EstimatorSpec(mode, made, made[0], step)

    def given():
        return tf.data.Dataset.from_tensors(images)

    estimator = tf.estimator.Estimator(model, "run")
    note("evaluate", estimator.evaluate(given)["loss"])
    note("predict", list(estimator.predict(given))[0])

    layers = [tf.keras.layers.Lambda(totals, input_shape=images.shape[1:])]
    network = tf.keras.Sequential([*layers, tf.keras.layers.Reshape([1])])
    note("keras", network.predict(images, batch_size=16)[0, 0])
    network.compile("sgd", lambda labels, made: made[:1])
    note("fit", network.fit(images, np.zeros(16), 16, shuffle=False, verbose=0).history["loss"][0])

    x = tf.placeholder(tf.float32, [None, 24, 24, 64])
    for way in (tf.Session, tf.InteractiveSession):
        note(way.__name__, way().run(totals(x), {x: images})[0])

    pair = tf.placeholder(tf.float32, [2])
    assert tf.keras.backend.function([pair], [pair + 1])([np.ones(3)])[0].tolist() == [2, 2, 2]
    print(json.dumps([found, os.environ.get("TF_ENABLE_ONEDNN_OPTS")]))
"""


def test_every_session_gets_the_passes_unless_told_not_to(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    write(tmp_path, {"main.py": WAYS})
    runs = [run(tmp_path, *flags, "main.py") for flags in ([], ["--nofast"])]
    assert [done.returncode for done in runs] == [0, 0], [done.stderr for done in runs]
    (fast, chosen), (plain, left) = (json.loads(done.stdout) for done in runs)
    assert (chosen, left) == ("1" if platform.machine() == "x86_64" else None, None)
    assert len(fast) == 6
    for way, (_, total) in plain.items():
        assert not plain[way][0], way
        assert fast[way] == [True, pytest.approx(total, rel=1e-4)], way


def test_mixed_precision_reaches_a_programs_own_config_and_the_start_is_quiet(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    script = """
        import numpy as np, tensorflow as tf
        x = tf.placeholder(tf.float32, [64, 64])
        session = tf.Session(config=tf.ConfigProto(allow_soft_placement=True))
        print(session.run((x @ x)[0, 0], {x: np.eye(64) * 1.001}))
    """
    write(tmp_path, {"main.py": script})
    done = run(tmp_path, "--mixed_precision", "main.py")
    rounded = "Using float32, not mixed precision" not in done.stderr
    assert float(done.stdout) == pytest.approx(1.0 if rounded else 1.002, abs=1e-5)
    assert not any(word in done.stderr for word in ("cuInit", "cpu_feature_guard")), done.stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The setting is glibc's")
@pytest.mark.parametrize("own", [None, "glibc.malloc.hugetlb=1", "glibc.malloc.arena_max=2"])
def test_huge_pages_are_asked_for_the_program_alone(tmp_path, monkeypatch, own):
    script = """
        import os
        print(b"hugetlb=0x1" in open("/proc/self/environ", "rb").read())
        print(os.environ.get("GLIBC_TUNABLES"))
    """
    write(tmp_path, {"main.py": script})
    monkeypatch.setenv("MALLOC_ARENA_MAX", "4")  # Many images set it, and it has no bearing.
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if own:
        monkeypatch.setenv("GLIBC_TUNABLES", own)
    assert run(tmp_path, "main.py").stdout.split() == [str(not own), str(own)]


def test_the_collector_skips_tensorflow_and_still_finalises_the_programs_objects(tmp_path):
    script = """
        import gc

        class Log:
            def __del__(self):
                print("closed")

        log = Log()
        log.cycle = log
        import tensorflow as tf
        print(gc.isenabled(), gc.get_freeze_count() > 100_000)
        del log
    """
    write(tmp_path, {"main.py": script})
    assert run(tmp_path, "main.py").stdout.split() == ["True", "True", "closed"]
