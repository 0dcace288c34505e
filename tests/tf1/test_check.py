import re

import pytest

from tests.tf1.running import run, write

# A comment on a line gives a part of what `--check` must say about it.
PROJECT = {
    "train.py": """
        import tensorflow as tf
        import numpy as np
        from absl import flags
        from layers import *
        from lib import model
        import installed
        open("ran", "w")
        tf.flags.FLAGS.defined_later, np.float, tf.layers.dense, tf.GraphKeys.UPDATE_OPS
        tf.pack([1])  # Use tf.stack
        np.zeroes(3)  # 'zeros'
        tf.train.AdamOptimiser  # AdamOptimizer
        slim.conv2d, slim.conv9d  # conv9d
        tf.select = tf.where
        tf.select(True, 1, 2)

        def shadowed(tf, items):
            import elsewhere
            return tf.anything, [np.anything for np in items]

        try:
            summary = tf.scalar_summary  # guarded
        except AttributeError:
            summary = tf.summary.scalar
        if hasattr(tf, "mul"):
            tf.mul  # guarded
    """,
    "layers.py": """
        import tensorflow.compat.v1 as tf
        from tensorflow.python.ops import array_ops, no_such_ops  # private
        slim = tf.contrib.slim
        array_ops.stack, tf.estimator.Estimator
        for i in xrange(3): pass  # Python 2
        options.iteritems()  # Use items()
        options.has_key("rate")  # `in`
        six.iterkeys(options)
        text = unicode if six.PY2 else str
        try:
            import cPickle as pickle
        except ImportError:
            import pickle

        class Table:
            def itervalues(self): pass
        Table().itervalues()
    """,
    "lib/__init__.py": "",
    "lib/model.py": """
        from . import old
        from layers import tf as framework
        from keras.layers.core import Dense, Nothing  # Nothing
        import tensorflow.contrib.nothing  # not available
        framework.keras.utils.multi_gpu_model  # MirroredStrategy
    """,
    "lib/old.py": "x = 1\nprint x  # Python 2",
    "added_to_path/elsewhere.py": "import numpy\nnumpy.nothing  # no such name",
    "unused.py": "import numpy\nnumpy.nothing",
    "site-packages/installed.py": "import numpy\nnumpy.nothing",
}


def test_it_lists_just_the_names_that_will_fail_and_runs_nothing(tmp_path):
    write(tmp_path, PROJECT)
    done = run(tmp_path, "--check", "train.py")
    listed = {
        place: "guarded" if indent else message
        for indent, place, message in re.findall(r"^( *)(\S+:\d+): (.*)", done.stdout, re.M)
    }
    expected = {
        f"{name}:{number}": line.partition("  # ")[2]
        for name in PROJECT
        for number, line in enumerate((tmp_path / name).read_text().splitlines(), 1)
        if "  # " in line
    }
    assert listed.keys() == expected.keys(), done.stderr
    assert not {place: listed[place] for place in listed if expected[place] not in listed[place]}
    assert done.returncode == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("program", [["main.py"], ["-m", "main"], ["."]])
def test_a_sound_program_passes_however_it_was_saved(tmp_path, program):
    (tmp_path / "main.py").write_bytes(b"\xef\xbb\xbfimport numpy\r\n\r\nnumpy.int  # \xc3\xa9\r\n")
    done = run(tmp_path, "--check", *program)
    assert (done.returncode, done.stdout) == (0, "No problems in 1 file.\n")


def test_a_computed_import_brings_in_every_file(tmp_path):
    files = {
        "main.py": "import importlib, sys\nimportlib.import_module(sys.argv[1])",
        "nets/wide.py": "import numpy\nnumpy.nothing",
    }
    write(tmp_path, files)
    assert run(tmp_path, "--check", "main.py").stdout.startswith("nets/wide.py:2: numpy.nothing")
