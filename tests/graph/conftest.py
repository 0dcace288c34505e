import pytest
import tensorflow as tf


@pytest.fixture(params=["functions", "frames"])
def control_flow(request):
    """Each of TensorFlow's two ways to build conds and loops."""
    if request.param == "frames":
        tf.compat.v1.disable_control_flow_v2()
    yield
    tf.compat.v1.enable_control_flow_v2()
