import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler import precision
from tests.support import blobs, classifier, config, same_bits

needs_bfloat16 = pytest.mark.skipif(
    not precision.is_mixed(precision.with_mixed_precision(None)), reason="no bfloat16 here"
)


def trained(run_dir=None, last_step=20, **options):
    trainer = mt.Trainer(classifier, config(run_dir, last_step=last_step, **options))
    trainer.train(blobs())
    return trainer.variables()


@needs_bfloat16
def test_it_changes_only_the_rounding_and_resumes_exactly(tmp_path):
    plain, mixed = trained(), trained(mixed_precision=True)
    assert 1e-5 < np.abs(mixed["net/w1"] - plain["net/w1"]).max() < 0.05
    trained(tmp_path, 7, mixed_precision=True)
    assert same_bits(trained(tmp_path, mixed_precision=True), mixed)
    stored = tf.train.load_checkpoint(str(tmp_path)).get_variable_to_dtype_map()
    assert stored["net/w1"] == tf.float32
    assert tf.bfloat16 not in stored.values()


@needs_bfloat16
@pytest.mark.parametrize("asked", [False, True])
def test_check_names_it(asked):
    trainer = mt.Trainer(classifier, config(last_step=10**6, mixed_precision=asked))
    report = trainer.check(blobs())
    assert (precision.NAME in str(report)) == asked
    assert (report.plan.path == "xla") != asked


def test_another_processor_stays_in_float32(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(precision, "_PROCESSOR", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text("flags : fpu avx2 avx512f\n")
    precision._stay_in_float32.cache_clear()
    assert same_bits(trained(mixed_precision=True), trained())
    assert "Using float32, not mixed precision: it needs" in caplog.text
