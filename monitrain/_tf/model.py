"""Private parts of TensorFlow and Keras that building, mending and exporting a model need."""

import contextlib
import random
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.saved_model.utils_impl import build_tensor_info_internal

_KERAS_3_STATE = "keras.src.backend.common.global_state"
_KERAS_3_FRESH = (
    "object_name_uids",
    "global_seed_generator",
    "global_random_seed",
    "uninitialized_variables",  # Keras appends to this list, so the one put back must be unused.
)
_KERAS_2_BACKENDS = ("tf_keras.src.backend", "keras.src.backend")
_KERAS_SOURCE = re.compile(r"[\\/](tf_)?keras[\\/]src[\\/]")
_KERAS_2_SOURCE = re.compile(r"keras.src.engine.base_layer")
_OPTIMIZER_SOURCE = re.compile(r"(keras.src.optimizers|python.training.optimizer\.py)")
_PATCHING = threading.RLock()
_IDENTICAL, _NOT_IDENTICAL = tf.Tensor.__eq__, tf.Tensor.__ne__
_COMPARE_BY_IDENTITY = {"tensorflow", "monitrain", *sys.stdlib_module_names} - {"__main__"}


def add_control_inputs(op: tf.Operation, before: Iterable[tf.Operation]) -> None:
    """Make `op`, which exists already, wait for `before`."""
    op._add_control_inputs([other for other in before if other not in op.control_inputs])


@contextlib.contextmanager
def as_in_tf_function() -> Iterator[None]:
    """Give code that was written for `tf.function` its meaning in a plain graph.

    `cond` and `while_loop` run every write in their bodies, in program order, and `==` compares
    tensors by value, where a plain graph would silently answer False.
    """
    graph = tf.compat.v1.get_default_graph()
    with _PATCHING, contextlib.ExitStack() as undo:
        if not tf.compat.v1.control_flow_v2_enabled():
            tf.compat.v1.enable_control_flow_v2()
            undo.callback(tf.compat.v1.disable_control_flow_v2)
        if not isinstance(tf.TensorShape([1])[0], int):
            tf.compat.v1.enable_v2_tensorshape()
            undo.callback(tf.compat.v1.disable_v2_tensorshape)
        for owner, name, value in [
            (graph, "_add_control_dependencies", True),
            (tf.Tensor, "__eq__", _by_value(_IDENTICAL, tf.raw_ops.Equal)),
            (tf.Tensor, "__ne__", _by_value(_NOT_IDENTICAL, tf.raw_ops.NotEqual)),
        ]:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _by_value(usual: Callable[..., Any], op: Callable[..., tf.Tensor]) -> Callable[..., Any]:
    """A comparison that only this thread sees, and only outside the graph's own libraries."""
    thread = threading.get_ident()

    def compare(tensor: tf.Tensor, other: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if other is None or threading.get_ident() != thread or caller in _COMPARE_BY_IDENTITY:
            return usual(tensor, other)
        return op(x=tensor, y=other, incompatible_shape_error=False)

    return compare


def make_untrainable(variable: tf.Variable) -> None:
    variable._trainable = False
    collection = variable.graph.get_collection_ref(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    collection[:] = [other for other in collection if other is not variable]


def set_constraint(variable: tf.Variable, constraint: Callable[[Any], Any]) -> None:
    variable._constraint = constraint


def keras_owner(initial_value: Any) -> Any:
    """The Keras 3 variable that is making a `tf.Variable` from `initial_value`, or None."""
    if getattr(initial_value, "__qualname__", "").startswith("Variable._initialize_with_init"):
        return initial_value.__closure__[
            initial_value.__code__.co_freevars.index("self")
        ].cell_contents
    return None


def with_constant_seeds(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
    """A variable creator for Keras 3 initialisers that call `keras.random` with no seed.

    They would read a seed variable that is not yet initialised, and all get the same seed.
    """
    if keras_owner(kwargs.get("initial_value")) is None:
        return create(**kwargs)
    state = _keras_states()[0]
    generator = state.get("global_seed_generator")
    state["global_seed_generator"] = types.SimpleNamespace(
        next=lambda ordered: tf.constant([random.getrandbits(30), 0])
    )
    try:
        return create(**kwargs)
    finally:
        state["global_seed_generator"] = generator


def keras_layers(layer: Any) -> list[Any]:
    """A Keras 3 layer and every layer inside it."""
    return list(layer._flatten_layers())


def seed_generators(layer: Any) -> list[Any]:
    """The `SeedGenerator`s of a Keras 3 layer and of every layer inside it."""
    return [generator for inner in keras_layers(layer) for generator in inner._seed_generators]


def compile_arguments(model: Any) -> dict[str, Any]:
    """The arguments of a Keras 3 model's `compile` that decide what it computes."""
    names = ("loss", "loss_weights", "metrics", "weighted_metrics")
    given = {name: model._compile_config.config[name] for name in names}
    return given | {"optimizer": model.optimizer}


def keras_call(model: Any, x: Any, *, training: bool) -> Any:
    """Call a Keras 3 model as `fit` does: in no mode at all, if `call` takes no `training`."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def keras_loss(model: Any, x: Any, y: Any, predicted: Any, *, training: bool) -> tf.Tensor:
    """`compute_loss` as `fit` calls it, which allows overrides that take no `training`."""
    return model._compute_loss(x, y, predicted, training=training)


def keras_notes(tensor: Any) -> dict[str, tf.Tensor]:
    """What Keras has attached to a tensor: its mask, and the logits behind a softmax."""
    notes = {name: getattr(tensor, name, None) for name in ("_keras_mask", "_keras_logits")}
    return {name: note for name, note in notes.items() if note is not None}


def set_keras_notes(tensor: Any, notes: dict[str, tf.Tensor]) -> None:
    for name, note in notes.items():
        setattr(tensor, name, note)


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """Run eagerly, even inside a graph or after `disable_v2_behavior()`."""
    return tf.__internal__.eager_context.eager_mode()


def eager_is_disabled() -> bool:
    """Whether eager mode is off for the whole process, and not just inside a graph."""
    return context.default_execution_mode == context.GRAPH_MODE


@contextlib.contextmanager
def fresh_keras_state() -> Iterator[None]:
    """Give Keras new name counters and random generators, then put back all that it had."""
    saved = [dict(state) for state in _keras_states()]
    names = [(seen, set(seen)) for seen in _keras_2("OBSERVED_NAMES")]
    for state in _keras_states():
        for name in (*_KERAS_3_FRESH, "generator"):
            state.pop(name, None)
    for seen, _ in names:
        seen.clear()
    try:
        yield
    finally:
        for state, old in zip(_keras_states(), saved, strict=True):
            state.clear()
            state.update(old)
        for seen, old_names in names:
            seen.clear()
            seen.update(old_names)


def _keras_states() -> list[dict[str, Any]]:
    """This thread's global state in each Keras; an empty one for a Keras that is not loaded."""
    holders = [
        getattr(sys.modules.get(_KERAS_3_STATE), "GLOBAL_STATE_TRACKER", None),
        *_keras_2("_SEED_GENERATOR"),
        *_keras_2("_SESSION"),
    ]
    return [{} if holder is None else vars(holder) for holder in holders]


def _keras_2(attribute: str) -> list[Any]:
    backends = (sys.modules.get(name) for name in _KERAS_2_BACKENDS)
    return [getattr(backend, attribute) for backend in backends if hasattr(backend, attribute)]


def take_keras_2_weights(graph: tf.Graph) -> list[tuple[tf.Variable, Any]]:
    """The values in the session that Keras 2 opens to set weights in `graph`, which is closed."""
    weights: list[tuple[tf.Variable, Any]] = []
    for holder in _keras_2("_SESSION"):
        if holder.session is not None and holder.session.graph is graph:
            variables = graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
            held = [v for v in variables if getattr(v, "_keras_initialized", False)]
            weights += zip(held, holder.session.run(held), strict=True)
            holder.session.close()
            holder.session = None
            for variable in held:
                variable._keras_initialized = False  # Keras's next session has to start it again.
    return weights


def keras_method(op: tf.Operation) -> str | None:
    """What Keras was doing when it made `op`: a layer's "call", or "other". None if not Keras."""
    frames = list(op.traceback or ())
    in_keras = {frame.name for frame in frames if _KERAS_SOURCE.search(frame.filename)}
    if not in_keras:
        return None
    phases = [frame.name for frame in frames if frame.name in ("call", "build")]
    return "call" if "__call__" in in_keras and phases[-1:] == ["call"] else "other"


def creation_order(op: tf.Operation) -> int:
    return op._id


def set_initial_value(variable: tf.Variable, value: tf.Tensor) -> None:
    variable.initializer._update_input(1, value)
    variable._initial_value = value


def made_by_optimizer(op: tf.Operation) -> bool:
    """Whether an optimiser of TensorFlow or Keras made `op`, as it does its slots and counters."""
    return _made_in(_OPTIMIZER_SOURCE, op)


def made_by_keras_2(op: tf.Operation) -> bool:
    """Whether a layer of Keras 2 made `op`."""
    return _made_in(_KERAS_2_SOURCE, op)


def _made_in(source: re.Pattern[str], op: tf.Operation) -> bool:
    return any(source.search(frame.filename) for frame in getattr(op, "traceback", None) or ())


def tensor_info(tensor: Any) -> Any:
    """`build_tensor_info`, without the deprecation notice that a user could do nothing about."""
    return build_tensor_info_internal(tensor)
