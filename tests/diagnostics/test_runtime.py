import json
import platform

import numpy as np
import tensorflow as tf

import monitrain as mt


def test_it_reports_the_versions_in_use_as_json_values():
    info = mt.runtime_info()
    assert json.loads(json.dumps(info)) == info
    assert info["tensorflow"] == tf.__version__
    assert info["numpy"] == np.__version__
    assert info["python"] == platform.python_version()
    assert "CPU:0" in info["devices"]
    assert info["keras"][0] in info["keras_mode"] or "legacy" in info["keras_mode"]
    assert (info["cuda"] is not None) == tf.test.is_built_with_cuda()
