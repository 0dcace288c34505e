import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from monitrain.checkpoints import read_record, write_json, write_record
from monitrain.checkpoints.state import decode, encode
from monitrain.errors import CheckpointError, UsageError

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
)
keys = st.text() | st.integers() | st.sampled_from(["$tuple", "$dict", (1, "a")])
states = st.recursive(leaves, lambda s: st.lists(s) | st.tuples(s, s) | st.dictionaries(keys, s))


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@given(states)
@example([np.ones(2, tf.bfloat16.as_numpy_dtype), np.float64("nan"), np.str_("a"), -np.inf])
@example([np.random.RandomState(0).get_state(), np.random.default_rng(0).bit_generator.state])
@example(
    [
        np.ones((2, 3), tf.dtypes.experimental.float8_e5m2.as_numpy_dtype).T,
        tf.bfloat16.as_numpy_dtype(2),
    ]
)
@example(np.zeros(1, [(f"field{number}", "f4") for number in range(900)]))
@example({"$tuple": [b"", np.zeros(2, "i4,f8"), np.eye(2).T]})
def test_state_comes_back_as_it_went_in(value):
    text, blob = encode({"value": value})
    strict(text)
    assert repr(decode(text, blob)) == repr({"value": value})


LOSSY = [np.ma.array([1], mask=[True]), np.zeros(1, [("a", tf.bfloat16.as_numpy_dtype)])]


@pytest.mark.parametrize("value", [{1}, object(), np.array([None]), *LOSSY])
def test_anything_else_is_named_by_its_path(value):
    with pytest.raises(UsageError, match=r"state\['hooks'\]\[1\]\['x'\] cannot be saved"):
        encode({"hooks": [0, {"x": value}]})


def test_write_json_is_strict(tmp_path):
    value = {"loss": np.float32("nan"), "all": np.array([1.5, np.inf]), "path": pathlib.Path("a")}
    write_json(tmp_path / "result.json", value)
    (file,) = tmp_path.iterdir()
    assert strict(file.read_text()) == {"loss": None, "all": [1.5, None], "path": "a"}


def test_the_record(tmp_path):
    for directory in (tmp_path, f"ram://{tmp_path.name}"):
        assert read_record(directory) is None
        write_record(directory, {"seed": 1})
        assert read_record(directory) == {"seed": 1, "format_version": 1}
    for text, problem in [
        ('{"format_version": 2}', "Upgrade"),
        ("{", "damaged"),
        ("[]", "damaged"),
    ]:
        (tmp_path / "run.json").write_text(text, encoding="utf-8-sig")
        with pytest.raises(CheckpointError, match=problem):
            read_record(tmp_path)
