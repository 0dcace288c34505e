"""Calls a build function in a graph of its own, so that one seed gives one model."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf.gradients import owning_custom_gradients
from monitrain.errors import UsageError
from monitrain.model.freezing import Freezer
from monitrain.model.isolation import isolated
from monitrain.model.keras import KerasBuild
from monitrain.model.model import Model
from monitrain.model.parameters import bind, call
from monitrain.model.weights import adopt_set_weights

_STEP = tf.compat.v1.GraphKeys.GLOBAL_STEP


@dataclasses.dataclass(frozen=True)
class Built:
    """A model, and the value of each of its parameters except `specs`."""

    model: Model
    params: dict[str, Any]


class _BuildCreatesStep(BaseException):
    """The build function creates the global step. No `except Exception` of its own hides this."""


def build_model(
    build: Callable[..., Any],
    params: Mapping[str, Any],
    *,
    seed: int,
    facts: Mapping[str, Any],
    freeze: Sequence[str] = (),
) -> Built:
    """Call `build` in a fresh graph that has a global step.

    Args:
        build: Returns a `Model`, or what `Model.from_keras` returns.
        params: The user's values for its parameters.
        seed: Seeds the graph, Keras, and NumPy and Python until `build` returns.
        facts: Values read from the data, for the parameters that `params` does not give.
        freeze: Regular expressions for the variables that must not train.
    """
    values = bind(build, params, facts)
    recorded = {name: value for name, value in values.items() if name != "specs"}

    def run() -> Model:
        model = call(build, values)
        if isinstance(model, KerasBuild):
            model = model.build_for_outer(recorded, facts)
        return _checked(model, build)

    # Only running `build` shows whether it expects a global step or creates one.
    try:
        return Built(_in_fresh_graph(run, seed, freeze, create_step=True), recorded)
    except _BuildCreatesStep:
        pass
    return Built(_in_fresh_graph(run, seed, freeze, create_step=False), recorded)


def _in_fresh_graph(
    run: Callable[[], Model], seed: int, freeze: Sequence[str], *, create_step: bool
) -> Model:
    freezer = Freezer(freeze)

    def notice_step(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        is_step = kwargs.get("name") == _STEP and not graph.get_name_scope()
        if is_step and create_step:
            raise _BuildCreatesStep
        variable = create(**kwargs)
        if is_step and not graph.get_collection(_STEP):
            _adopt_step(variable)
        return variable

    with tf.Graph().as_default() as graph, isolated(seed), owning_custom_gradients(graph):
        graph.seed = seed
        if create_step:
            # Not `create_global_step`, which would also take the name from `get_variable`.
            # A reference variable, the default without v2 behaviour, would rule XLA out.
            step = tf.compat.v1.Variable(0, False, name=_STEP, dtype=tf.int64, use_resource=True)
            _adopt_step(step)
        try:
            with (
                tf.variable_creator_scope(freezer),
                tf.variable_creator_scope(notice_step),
                _listing_step_once(graph),
            ):
                model = run()
        except ValueError as error:
            if create_step and f'"{_STEP}" already exists' in str(error):
                raise _BuildCreatesStep from None
            if "No variables to optimize" in str(error):
                freezer.require_trainable()
            raise
        except RuntimeError as error:
            if "constraint function on a sparse variable" in str(error):
                raise UsageError(
                    "A tf.compat.v1 optimiser cannot apply the constraint of an embedding, whose "
                    "gradient is sparse. Use from_keras with a Keras optimiser, or make the "
                    "gradient dense with tf.convert_to_tensor before apply_gradients."
                ) from error
            raise
        except (AttributeError, ImportError) as error:
            _explain_legacy_layers(error)
            raise
        if create_step and len(graph.get_collection(_STEP)) > 1:
            raise _BuildCreatesStep
        tf.compat.v1.train.get_or_create_global_step()
        for variable in tf.compat.v1.global_variables():
            adopt_set_weights(variable)
        freezer.verify(model)
        freezer.require_trainable()
    return model


@contextlib.contextmanager
def _listing_step_once(graph: tf.Graph) -> Iterator[None]:
    """The build may add a step to the collection that already has it, and then ask for it."""
    add = graph.add_to_collection

    def add_unless_listed(name: str, value: Any) -> None:
        if name != _STEP or not any(value is step for step in graph.get_collection(_STEP)):
            add(name, value)

    graph.add_to_collection = add_unless_listed
    try:
        yield
    finally:
        del graph.add_to_collection


def _adopt_step(variable: tf.Variable) -> None:
    if not variable.dtype.is_integer:
        raise UsageError(
            f"The variable {_STEP} is {variable.dtype.base_dtype.name}, and must be an integer. "
            "Use tf.compat.v1.train.get_or_create_global_step()."
        )
    tf.compat.v1.add_to_collection(_STEP, variable)


def _checked(model: Any, build: Callable[..., Any]) -> Model:
    name = getattr(build, "__name__", "The build function")
    if not isinstance(model, Model):
        fix = "End it with `return mt.Model(inputs={...}, train_op=...)`."
        if hasattr(model, "fit"):
            fix = f"For a Keras model, use mt.Model.from_keras({name}, loss=..., optimizer=...)."
        returned = "None" if model is None else f"a {type(model).__name__}"
        raise UsageError(f"{name} must return an mt.Model, but returned {returned}. {fix}")
    if model.graph is not tf.compat.v1.get_default_graph():
        raise UsageError(
            f"{name} returned a Model from another graph. Make its ops inside the function, in "
            "the default graph, or give the Trainer the Model itself."
        )
    return model


def _explain_legacy_layers(error: Exception) -> None:
    """Raise an error with the fix if `error` comes from v1 layers that lack Keras 2."""
    text = str(error)
    if "not available with Keras 3" in text or "Keras cannot be imported" in text:
        installed = importlib.util.find_spec("tf_keras") is not None
        install = "" if installed else 'Run `pip install ".[legacy]"` in the monitrain checkout. '
        raise UsageError(
            f"{text} tf.compat.v1.layers and tf.compat.v1.nn.rnn_cell need tf-keras, the `legacy` "
            f"extra. {install}Set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
        ) from error
