"""The ways in which programs import tf.contrib. test_contrib.py runs this as TensorFlow 1 code."""

import pickle
import sys

import pytest
import tensorflow as tf

from monitrain.tf1.contrib import load
from monitrain.tf1.contrib.table import MODULES


def run(code):
    names = {"tf": tf}
    exec(code, names)
    return names


# A name loads only its own source.
assert "tf_slim" not in sys.modules
assert tf.contrib.layers.xavier_initializer and tf.contrib.rnn.LSTMCell is tf.nn.rnn_cell.LSTMCell
assert not [name for name in sys.modules if "seq2seq" in name or "contrib.rnn." in name]

names = run("from tensorflow.contrib.rnn import *")
assert names["NASCell"] is tf.contrib.rnn.NASCell and "_linear" not in names
names = run("from tensorflow.contrib.slim.python.slim.nets.resnet_v1 import *")
assert callable(names["resnet_v1_50"]) and names["tf"] is tf

# `arg_scope` is a module and a function of one package. 1.15 gives the function.
run("from tensorflow.contrib.framework.python.ops.arg_scope import add_arg_scope")
names = run("from tensorflow.contrib.framework.python.ops import arg_scope, variables")
assert names["arg_scope"] is tf.contrib.slim.arg_scope
assert names["variables"].model_variable is tf.contrib.slim.model_variable

assert pickle.loads(pickle.dumps(tf.contrib.slim)) is tf.contrib.slim

with pytest.raises(ImportError, match=r"real_valued_column .*numeric_column"):
    run("from tensorflow.contrib.layers import real_valued_column")

for module in map(load, MODULES):
    for name in module.__all__:
        getattr(module, name)
