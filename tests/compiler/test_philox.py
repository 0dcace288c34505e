import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from monitrain.compiler.backends.xla import philox


@tf.function(jit_compile=True, autograph=False)
def compiled_uniform(seed):
    return philox.draw(tf.constant([3, 5]), *philox.key_and_counter(seed), normal=False)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@given(data=st.data())
def test_a_seed_gives_the_bits_of_the_cpu_kernel(dtype, data):
    seed = data.draw(hnp.arrays(dtype, 2))
    np.testing.assert_array_equal(compiled_uniform(seed), tf.random.stateless_uniform([3, 5], seed))
