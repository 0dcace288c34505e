"""`tf.contrib.predictor`: a model that stays loaded between predictions."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from monitrain.tf1 import sessions

v1 = tf.compat.v1


@dataclasses.dataclass
class Predictor:
    """Call it with a dict of inputs to get a dict of outputs."""

    graph: tf.Graph
    session: Any
    feed_tensors: dict[str, Any]
    fetch_tensors: dict[str, Any]

    def __call__(self, input_dict: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := sorted(set(input_dict) - set(self.feed_tensors)):
            raise ValueError(
                f"The model has no inputs {unknown}. It has {list(self.feed_tensors)}."
            )
        feeds = {self.feed_tensors[key]: x for key, x in input_dict.items() if x is not None}
        return self.session.run(self.fetch_tensors, feeds)


def from_saved_model(
    export_dir: Any,
    signature_def_key: str | None = None,
    signature_def: Any = None,
    input_names: Mapping[str, str] | None = None,
    output_names: Mapping[str, str] | None = None,
    tags: str | None = None,
    graph: tf.Graph | None = None,
    config: Any = None,
) -> Predictor:
    """Load a SavedModel. Choose its tensors by a signature's key, a signature, or their names."""
    ways = (signature_def_key, signature_def, input_names or output_names)
    if sum(way is not None for way in ways) > 1 or (input_names is None) != (output_names is None):
        raise ValueError("Give signature_def_key, signature_def, or input_names and output_names.")
    graph = graph or tf.Graph()
    with graph.as_default():
        session = sessions.Session(config=config)
        loaded = v1.saved_model.loader.load(session, (tags or "serve").split(","), export_dir)
    if input_names is None or output_names is None:
        signature = signature_def or _choose(loaded.signature_def, signature_def_key)
        input_names = {key: info.name for key, info in signature.inputs.items()}
        output_names = {key: info.name for key, info in signature.outputs.items()}
    inputs, outputs = (
        {key: graph.get_tensor_by_name(name) for key, name in names.items()}
        for names in (input_names, output_names)
    )
    return Predictor(graph, session, inputs, outputs)


def from_estimator(
    estimator: Any,
    serving_input_receiver_fn: Callable,
    output_key: str | None = None,
    graph: tf.Graph | None = None,
    config: Any = None,
) -> Predictor:
    """Build an Estimator's serving graph, and restore its newest checkpoint."""
    graph = graph or tf.Graph()
    with graph.as_default():
        receiver = serving_input_receiver_fn()
        spec = estimator.model_fn(receiver.features, None, "infer", estimator.config)
        output = _choose(spec.export_outputs, output_key)
        signature = output.as_signature_def(receiver.receiver_tensors)
        creator = v1.train.ChiefSessionCreator(config=config, checkpoint_dir=estimator.model_dir)
        session = sessions.MonitoredSession(creator)
    inputs, outputs = (
        {key: graph.get_tensor_by_name(info.name) for key, info in infos.items()}
        for infos in (signature.inputs, signature.outputs)
    )
    return Predictor(graph, session, inputs, outputs)


def _choose(signatures: Mapping[str, Any], key: str | None) -> Any:
    key = key or "serving_default"
    for name in (key, f"default_input_alternative:{key}"):
        if name in signatures:
            return signatures[name]
    raise ValueError(f"The model has no signature {key!r}. It has {sorted(signatures)}.")
