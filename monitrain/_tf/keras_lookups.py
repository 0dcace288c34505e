"""Lets Keras 3's lookup layers, which expect to read their tables at once, be made in a graph."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from monitrain._tf.model import eager_mode

_LAYERS = "keras.src.layers.preprocessing"


@contextlib.contextmanager
def lookups_in_graph(graph: tf.Graph) -> Iterator[None]:
    """Make `vocabulary_size` and `adapt` work in `graph`. Only one thread may be inside."""
    lookup = getattr(sys.modules.get(f"{_LAYERS}.index_lookup"), "IndexLookup", None)
    with contextlib.ExitStack() as undo:
        if hasattr(lookup, "stateless_call"):  # Keras 3 is loaded.
            text = sys.modules[f"{_LAYERS}.text_vectorization"].TextVectorization
            for owner, name, method in [
                (lookup, "vocabulary_size", _vocabulary_size),
                (lookup, "adapt", _adapt),
                (text, "adapt", _adapt),
            ]:
                usual = getattr(owner, name)
                undo.callback(setattr, owner, name, usual)
                setattr(owner, name, _only_in(graph, method, usual))
        yield
    # A layer that is made with no vocabulary registers None as its table's initialiser.
    initializers = graph.get_collection_ref(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
    initializers[:] = [op for op in initializers if op is not None]


def _only_in(graph: tf.Graph, method: Any, usual: Callable[..., Any]) -> Any:
    def either(layer: Any, *args: Any, **kwargs: Any) -> Any:
        inside = not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is graph
        return method(usual, layer, *args, **kwargs) if inside else usual(layer, *args, **kwargs)

    return either


def _vocabulary_size(usual: Callable[..., Any], layer: Any) -> int:
    initializer = layer.lookup_table._initializer
    if isinstance(initializer, tf.lookup.TextFileInitializer):
        with tf.io.gfile.GFile(layer.input_vocabulary, "rb") as lines:
            count = sum(1 for _ in lines)
    elif hasattr(initializer, "_keys"):
        count = initializer._keys.shape[0] or initializer._values.shape[0]
    else:
        count = 0  # It has no vocabulary yet.
    return count + layer._token_start_index()


def _adapt(usual: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> None:
    """Adapt an eager twin, and take its vocabulary."""
    config = layer.get_config()
    if config["output_mode"] == "tf_idf" or not type(layer).__module__.startswith("keras."):
        usual(layer, *args, **kwargs)  # It fails, and the error is explained further up.
        return
    with eager_mode():
        twin = type(layer).from_config(config | {"vocabulary_size": None})
        twin.adapt(*args, **kwargs)
        vocabulary = twin.get_vocabulary(include_special_tokens=False)
    layer.set_vocabulary(vocabulary)
