"""What makes two trials the same, and what is sent to them."""

import dataclasses
import os
import re
import subprocess
import sys
import tempfile
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl import flags
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from monitrain.sweeps import shipping
from monitrain.sweeps.fingerprint import Fingerprint
from monitrain.sweeps.grid import TrialSpec, identify

CELL = """
import dataclasses, enum, functools, os
WIDTH, UNUSED = 3, 1
KINDS = {"a", "b", "c", "d"}
class Mode(enum.Enum):
    FAST = 11
@dataclasses.dataclass
class Block:
    depth: int = 4
    @property
    def size(self):
        return self.depth * 5
    @staticmethod
    def scale():
        return 6
@functools.lru_cache
def helper(n):
    return helper(n - 1) if n else 7
def outer(k):
    def build(rate=0.8):
        return [WIDTH * k + helper(i) for i in KINDS], Block(), Mode.FAST, os.getenv("SWEPT")
    return build
build = functools.partial(outer(9), rate=0.25)
"""


def digest(value):
    return Fingerprint(value).digest


def of_cell(source):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return digest(scope["build"])


@pytest.mark.parametrize(
    "old", ["= 3", '"d"', "11", "= 4", "* 5", "n 6", "e 7", "0.8", "(9", "0.25", "* k"]
)
def test_any_change_that_the_build_function_can_see_counts(old):
    new = {'"d"': '"e"', "* k": "- k"}.get(old, old + "1")
    assert of_cell(CELL.replace(old, new)) != of_cell(CELL)


def test_layout_unused_values_and_the_process_do_not_count(monkeypatch):
    assert of_cell("\n# A comment.\n" + CELL.replace("3, 1", "3, 2")) == of_cell(CELL)
    code = CELL + "from monitrain.sweeps.fingerprint import *\nprint(Fingerprint(build).digest)"

    def elsewhere(**environment):
        return subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)

    assert elsewhere(PYTHONHASHSEED="1") == elsewhere(PYTHONHASHSEED="2") != elsewhere(SWEPT="1")


@pytest.mark.parametrize(
    "body",
    ["import beside; return beside.f()", "from beside import f; return f()", "return beside.f()"],
)
def test_what_the_script_sets_in_a_module_counts_if_it_is_used(body, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "beside.py").write_text("import time\nA, NOW = 0, time.time()\ndef f(): return A")
    digests = []
    for value in (1, 1, 2):
        digests.append(of_cell(f"import beside\nbeside.A = {value}\ndef build(): {body}"))
        del sys.modules["beside"]
    assert digests[0] == digests[1] != digests[2]


def test_a_modules_function_that_is_sent_by_value_counts_by_value(tmp_path, monkeypatch):
    """The trial never loads its file."""
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for value in (1, 22):
        source = f"import tensorflow as tf\n@tf.function\ndef build(): return {value}"
        (tmp_path / "beside.py").write_text(source)
        digests.add(of_cell("from beside import build"))
        del sys.modules["beside"]
    assert len(digests) == 2


def test_only_the_flags_that_are_read_count():
    values = flags.FlagValues()
    for name in ("width", "jobs"):
        flags.DEFINE_integer(name, 1, "", flag_values=values)
    digests = []
    for argument in ("--jobs=1", "--jobs=2", "--width=2"):
        values(["program", argument])
        digests.append(digest(lambda: values.width))
    assert digests[0] == digests[1] != digests[2]


def test_keras_objects_count_by_their_settings():
    def adam(rate):
        return digest(keras.optimizers.Adam(rate, name="adam"))

    first = adam(0.1)
    time.sleep(1)  # Its pickle has the time in seconds.
    assert adam(0.1) == first != adam(0.2)


def test_arrays_count_by_content():
    a = np.arange(12.0).reshape(3, 4)
    assert digest(a) == digest(np.asfortranarray(a))
    others = [a, a.reshape(4, 3), a.astype(np.float32), a.view(np.int64), a + (a == 11), a[:0]]
    assert len(set(map(digest, others))) == len(others)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(VALUES, VALUES)
def test_values_differ_when_their_digests_do_and_names_are_safe(first, second):
    assert (digest(first) == digest(second)) == (repr(first) == repr(second))
    name = TrialSpec({"a": first, "../b": second}, {}, mt.Config(), "0" * 64, "").name
    assert re.fullmatch(r"[A-Za-z0-9][\w.,=-]{,100}", name)


def test_options_that_shape_the_result_count(tmp_path):
    def of(**options):
        return identify({}, dataclasses.replace(base, **options), Fingerprint(None))[:2]

    base = mt.Config(last_step=10, seed=0, warm_start=tmp_path)
    identity, family = of()
    assert of(run_dir="a", progress=False, keep_checkpoints=1) == (identity, family)
    assert of(last_step=20)[0] != identity and of(last_step=20)[1] == family
    for options in ({"seed": 1}, {"batch_size": 1}, {"freeze": "a"}, {"eval_every_steps": 1}):
        assert of(**options)[1] != family
    (tmp_path / "model.ckpt-1.index").write_bytes(b"other weights")
    assert of()[1] != family


def test_arrays_are_shared_and_mapped_files_are_not_copied(tmp_path):
    whole = np.arange(60_000, dtype=np.float32).reshape(-1, 6)
    np.save(tmp_path / "a.npy", whole)
    mapped, changed = (np.load(tmp_path / "a.npy", mmap_mode=mode) for mode in ("r+", "c"))
    changed[0] = -1
    views = [mapped, mapped[7:, 1::2], mapped[::-1], np.asarray(mapped).T]
    with tempfile.TemporaryFile() as spool:
        parcel = shipping.pack(views, spool, "data")
        assert spool.tell() == 0 and len(parcel.pickled) < 2000
        received = parcel.open(spool.fileno())
        assert all(map(np.array_equal, received, views)) and type(received[1]) is np.memmap
        received[0][0] = 5
        assert mapped[0, 0] == 0

        arrays = [whole, whole, whole[:, ::2], whole.T, changed]
        parcel = shipping.pack(arrays, spool, "data")
        assert len(parcel.pickled) < 2000 and len(parcel.spans) == 4
        parcel.open(spool.fileno())[0][:] = 0
        assert all(map(np.array_equal, parcel.open(spool.fileno()), arrays))


def test_a_traced_tf_function_is_the_same_and_can_be_sent():
    @tf.function(input_signature=[tf.TensorSpec([])])
    def magnitude(x):
        return x if x > 0 else -x

    before = digest(magnitude)
    assert magnitude(-1.0) == 1 and digest(magnitude) == before
    with tempfile.TemporaryFile() as spool:
        received = shipping.pack(magnitude, spool, "it").open(spool.fileno())
    assert received.python_function.__code__.co_filename == __file__
    assert received(-2.0) == 2 and received.input_signature == magnitude.input_signature
