import os

from monitrain._tf.runtime import onednn_enabled


def test_tensorflow_says_whether_onednn_is_on():
    expected = {"0": [False], "1": [True]}.get(os.environ.get("TF_ENABLE_ONEDNN_OPTS"))
    assert onednn_enabled() in (expected or [False, True])
