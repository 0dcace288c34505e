"""Ground truth for a feed validator: small steps and the verdict each deserves.

Call ``case.build()`` inside a fresh ``tf.Graph().as_default()`` to get a `Step`.
Recorded on TensorFlow 2.22.1 (CPU) with NumPy 2.4.

Verdicts:
    ok         The step runs; a validator must not reject it.
    missing    It fails with "You must feed a value"; `names` are all the
               placeholder op names at fault (TensorFlow reports only one).
    conflict   A tensor is fed twice; `names` are the tensor names.
    bad_value  A value, key or fetch is invalid, corrupted or ignored; `names`
               are the tensor names, where there is a tensor to name.
    either     Run-time values or optimiser passes decide; `names` are the
               placeholders that may be demanded. Warn, but do not reject.
"""

from __future__ import annotations

import contextlib
from collections import namedtuple
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1

Verdict = Literal["ok", "missing", "conflict", "bad_value", "either"]
Feeds = dict[Any, Any]


@dataclass(frozen=True)
class Step:
    """One `run` call: the user's arguments and each hook's (fetches, feed_dict)."""

    fetches: Any
    feed_dict: Feeds | None = None
    hooks: list[tuple[Any, Feeds | None]] = field(default_factory=list)


Builder = Callable[[], Step]


@dataclass(frozen=True)
class Case:
    name: str
    build: Builder
    verdict: Verdict
    names: tuple[str, ...] = ()
    silent: bool = False  # The step is wrong, yet stock TensorFlow returns a result.


CASES: list[Case] = []


def case(verdict: Verdict, *names: str, silent: bool = False) -> Callable[[Builder], Builder]:
    """Register the decorated builder under its own name."""

    def register(build: Builder) -> Builder:
        CASES.append(Case(build.__name__, build, verdict, names, silent))
        return build

    return register


def ph(name: str, shape: Any = (), dtype: tf.DType = tf.float32) -> tf.Tensor:
    return v1.placeholder(dtype, shape, name=name)


def one() -> tf.Tensor:
    return tf.constant(1.0)


@contextlib.contextmanager
def control_flow(version: Literal[1, 2]) -> Iterator[None]:
    """Build conds and loops as Switch/Merge (1) or If/While (2); the flag is global."""
    select = {False: v1.disable_control_flow_v2, True: v1.enable_control_flow_v2}
    previous = v1.control_flow_v2_enabled()
    select[version == 2]()
    try:
        yield
    finally:
        select[previous]()


SPARSE = v1.SparseTensorValue(indices=[[0, 0]], values=[1.0], dense_shape=[2, 2])


# --- Reachability: hooks and user share one graph run and one feed dict ---


@case("missing", "x", "y")
def two_unfed() -> Step:
    ph("unused")
    return Step(ph("x") + ph("y"))


@case("missing", "x")
def hook_fetches_summary() -> Step:
    v1.summary.scalar("z", ph("x") * 2)
    return Step(one(), hooks=[({"summary": [v1.summary.merge_all()]}, None)])


@case("ok")
def hook_and_user_feed_each_other() -> Step:
    x, y = ph("x"), ph("y")
    return Step(x + 1, {y: 1.0}, [(y + 1, {x: 1.0})])


@case("ok")
def default_is_constant() -> Step:
    return Step(v1.placeholder_with_default(1.0, ()) + 1)


@case("ok")
def intermediate_fed() -> Step:
    h = ph("x") * 2
    return Step([h, h + 1], {h: 1.0})


@case("ok")
def multi_output_fed_output_used() -> Step:
    a, _ = tf.split(ph("x", [2]), 2)
    return Step(a + 1, {a: [1.0]})


@case("missing", "x")
def placeholder_op_fetched_although_fed() -> Step:
    x = ph("x")
    return Step("x", {x: 1.0})  # "x" is the op, which always raises; "x:0" would work.


@case("ok")
def control_dep_on_fed_placeholder() -> Step:
    x = ph("x")
    return Step(tf.group(x), {x: 1.0})


@case("missing", "x")
def control_dep_on_unfed_placeholder() -> Step:
    return Step(tf.group(ph("x")))


# --- Composite tensors ---


@case("missing", "s/shape")
def sparse_partial_feed() -> Step:
    s = v1.sparse_placeholder(tf.float32, name="s")
    return Step(tf.sparse.to_dense(s), {s.indices: SPARSE.indices, s.values: SPARSE.values})


@case("ok")
def composite_and_nested_keys() -> Step:
    x, y = ph("x"), ph("y")
    s = v1.sparse_placeholder(tf.float32, name="s")
    r = v1.ragged.placeholder(tf.float32, 1, [], name="r")
    rows = v1.ragged.constant_value([[1.0], [2.0, 3.0]])
    return Step([x + y, s, r * 2], {(x, (y,)): (1.0, (2.0,)), s: SPARSE, r: rows})


# --- Control flow and functions: captured tensors are evaluated before branching ---


def _cond(version: Literal[1, 2], pred: tf.Tensor, otherwise: Callable[[], Any]) -> tf.Tensor:
    with control_flow(version):
        return tf.cond(pred, one, otherwise)


def _loop(version: Literal[1, 2], count: Any) -> list[tf.Tensor]:
    """Return [counter, total] of a loop that adds placeholder x `count` times."""
    x = ph("x")
    with control_flow(version):
        return tf.while_loop(lambda i, _: i < count, lambda i, t: (i + 1, t + x), [0, 0.0])


@case("missing", "x")
def cond_v2_untaken_fed_predicate() -> Step:
    x, p = ph("x"), ph("p", (), tf.bool)
    return Step(_cond(2, p, lambda: x * 2), {p: True})


@case("either", "x")
def cond_v2_untaken_constant_predicate() -> Step:
    x = ph("x")
    return Step(_cond(2, tf.constant(True), lambda: x * 2))


@case("either", "cond/x")
def cond_v1_placeholder_inside_untaken() -> Step:
    p = ph("p", (), tf.bool)
    return Step(_cond(1, p, lambda: ph("x") * 2), {p: True})


@case("either", "x")
def cond_v2_placeholder_inside_taken() -> Step:
    p = ph("p", (), tf.bool)
    return Step(_cond(2, p, lambda: ph("x") * 2), {p: False})  # Hidden in a function body.


@case("missing", "x")
def while_v1_zero_iterations_fed() -> Step:
    n = ph("n", (), tf.int32)
    return Step(_loop(1, n)[1], {n: 0})


@case("either", "x")
def while_v1_zero_iterations_constant() -> Step:
    return Step(_loop(1, 0)[1])


@case("ok")
def while_v2_unfetched_loop_variable() -> Step:
    return Step(_loop(2, 3)[0])  # x is an input of While, but is pruned after lowering.


@case("either", "x")
def function_unused_capture() -> Step:
    x, y = ph("x"), ph("y")

    @tf.function(autograph=False)
    def body() -> tf.Tensor:
        _ = x * 2
        return y + 1

    return Step(body() * 2 + 1, {y: 1.0})


@case("missing", "x")
def function_creates_placeholder() -> Step:
    return Step(tf.function(lambda: ph("x") + 1, autograph=False)())  # Cannot be fed.


# --- Folding at graph construction (visible) and by optimisers (not visible) ---


@case("ok")
def static_shape_queries() -> Step:
    x = ph("x", [2, 3])
    return Step([tf.shape(x), tf.size(x), tf.zeros_like(x)])


@case("missing", "x")
def times_zero() -> Step:
    return Step(ph("x") * 0 + 1)  # Folded, but x is kept as a control input.


@case("either", "x")
def stack_then_slice() -> Step:
    x, y = ph("x"), ph("y")
    return Step(tf.stack([y, x])[0] + 1, {y: 1.0})


@case("either", "x")
def optimiser_drops_control_dep() -> Step:
    h = ph("x") * 2
    scaled = h * 3 + 1
    with tf.control_dependencies([h]):
        out = tf.identity(scaled)
    return Step(out * 2, {h: 1.0})


@case("either", "x")
def optimiser_reaches_behind_a_feed() -> Step:
    h = tf.tanh(ph("x"))
    return Step(tf.group(h * 2 + 1), {h: 1.0})  # The fed edge becomes a control edge.


@case("either", "x")
def optimiser_rewrites_a_fed_op() -> Step:
    x = ph("x")
    h = x + x  # The arithmetic optimiser recomputes h from x, bypassing the feed.
    return Step(tf.tanh(tf.identity(h)) + 1, {h: 1.0})


@case("missing", "x")
def gradient_needs_dynamic_shape() -> Step:
    x = ph("x", [None])
    return Step(tf.gradients(tf.reduce_sum(3 * x), x))


# --- tf.data ---


@case("missing", "x")
def iterator_initializer_unfed() -> Step:
    dataset = tf.data.Dataset.from_tensor_slices(ph("x", [None]))
    return Step(v1.data.make_initializable_iterator(dataset).initializer)


# --- Conflicts: stock compares raw keys, so two spellings of one tensor slip through ---


@case("conflict", "x:0")
def user_vs_hook() -> Step:
    x = ph("x")
    return Step(x + 0, {x: 1.0}, [(None, {x: 2.0})])


@case("conflict", "x:0")
def hook_vs_hook_same_value() -> Step:
    x = ph("x")
    return Step(x + 0, None, [(None, {x: 1.0}), (None, {x: 1.0})])


@case("conflict", "x:0", silent=True)
def user_name_vs_hook_tensor() -> Step:
    x = ph("x")
    return Step(x + 0, {"x:0": 1.0}, [(None, {x: 2.0})])  # The user wins.


@case("conflict", "x:0", silent=True)
def user_vs_self() -> Step:
    x = ph("x")
    return Step(x + 0, {x: 1.0, b"x:0": 2.0})  # The later key wins.


@case("conflict", "s/values:0", silent=True)
def sparse_vs_component() -> Step:
    s = v1.sparse_placeholder(tf.float32, name="s")
    return Step(s.values + 0, {s: SPARSE}, [(None, {s.values: [9.0]})])


# --- Bad values ---


def _echo(value: Any, shape: Any = (), dtype: tf.DType = tf.float32) -> Step:
    x = ph("x", shape, dtype)
    return Step(tf.identity(x), {x: value})


@case("ok")
def lossless_or_rounding_casts() -> Step:
    x, n = ph("x", [2]), ph("n", [2], tf.int32)
    return Step([x + 0, n + 0], {x: np.array([0.1, 0.2]), n: np.array([1.0, 2.0])})


@case("bad_value", "x:0")
def wrong_shape_on_unneeded_feed() -> Step:
    return Step(one(), {ph("x", [2]): [1.0, 2.0, 3.0]})


@case("bad_value", "x:0")
def ragged_list() -> Step:
    return _echo([[1.0], [2.0, 3.0]], None)


@case("bad_value", "x:0")
def tensor_as_value() -> Step:
    return _echo(one())


@case("bad_value", "x:0", silent=True)
def float_truncated() -> Step:
    return _echo(1.9, (), tf.int32)


@case("bad_value", "x:0")
def python_int_overflow() -> Step:
    return _echo(2**31, (), tf.int32)  # Only a bare int is range-checked.


@case("bad_value", "x:0", silent=True)
def none_becomes_nan() -> Step:
    return _echo([1.0, None], [2])


@case("bad_value", "x:0", silent=True)
def string_becomes_true() -> Step:
    return _echo("False", (), tf.bool)


# --- Bad keys ---


@case("bad_value")
def key_is_op_name() -> Step:
    ph("x")
    return Step(one(), {"x": 1.0})


@case("bad_value", "c:0")
def key_made_unfeedable() -> Step:
    c = tf.constant(2, name="c")
    tf.get_static_value(c)  # Calls Graph.prevent_feeding.
    return Step(c + 1, {c: 3})


@case("ok")
def ref_variable_fed() -> Step:
    v = v1.get_variable("v", initializer=1.0, use_resource=False)
    return Step(v * 2, {v: 5.0})


@case("bad_value", "v/Read/ReadVariableOp:0", silent=True)
def resource_variable_feed_ignored() -> Step:
    v = v1.get_variable("v", initializer=1.0, use_resource=True)
    return Step(v * 2, {v: 5.0})  # Gives 2, not 10: each use reads the variable afresh.


# --- Fetch structures ---

Pair = namedtuple("Pair", "left right")


class AttrsLike:
    """Recognised as an attrs class, without needing that package."""

    __attrs_attrs__ = (SimpleNamespace(name="item"),)

    def __init__(self, item: Any) -> None:
        self.item = item


def _every_structure() -> dict[Any, Any]:
    """Fetches that hide one of the placeholders a..h in each kind of container."""
    ph("a")
    return {
        "name": "a:0",
        0: Pair([ph("b") + 1], ((ph("c") + 1).op,)),  # Mixed keys defeat tf.nest.flatten.
        "attrs": AttrsLike(ph("d") + 1),
        "sparse": tf.SparseTensor([[0]], ph("e", [1]), [1]),
        "slices": tf.IndexedSlices(ph("f", [1]), tf.constant([0])),
        "ragged": tf.RaggedTensor.from_row_splits(ph("g", [1]), [0, 1], validate=False),
        "variable": tf.Variable(0.0).assign_add(ph("h")),
        "empty": [[], {}],
    }


@case("missing", *"abcdefgh")
def every_structure_unfed() -> Step:
    return Step(_every_structure())


@case("ok")
def every_structure_fed() -> Step:
    feeds = {f"{name}:0": [1.0] if name in "efg" else 1.0 for name in "abcdefgh"}
    return Step(_every_structure(), feeds, [(None, None)])  # A hook may fetch None.


@case("bad_value")
def none_nested_in_hook_fetches() -> Step:
    return Step(one(), hooks=[([None], None)])


class FixedHook(v1.train.SessionRunHook):
    """Asks for the same fetches and feeds on every run."""

    def __init__(self, fetches: Any, feed_dict: Feeds | None) -> None:
        self._args = v1.train.SessionRunArgs(fetches, feed_dict)

    def before_run(self, run_context: Any) -> Any:
        return self._args
