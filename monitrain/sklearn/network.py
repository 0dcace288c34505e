"""What a fitted estimator keeps: its prediction graph as bytes, and its weights as arrays."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.feeds import FeedChecker, Request
from monitrain.hooks.base import BuiltinHook
from monitrain.runtime.evaluation import eval_feeds
from monitrain.trainer.export_graph import ServingGraph


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Network:
    """Plain values, which need neither a session nor the function that built the model.

    Attributes:
        graph: A serialised `GraphDef`. The other attributes name its tensors and ops.
        weights: What to feed to `initializers`.
        setup: Fills the lookup tables.
    """

    graph: bytes
    weights: dict[str, Any]
    initializers: list[str]
    setup: str
    input: str
    output: str

    def predict(self, x: np.ndarray, batch_size: int) -> np.ndarray:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(v1.GraphDef.FromString(self.graph), name="")
        config = v1.ConfigProto(allow_soft_placement=True)
        # The session lasts for one call, in which optimising the graph seldom pays.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(graph=graph, config=config) as session:
            session.run(self.initializers, self.weights)
            session.run(self.setup)
            checker, runner = FeedChecker(graph, can_skip_hooks=False), Runner(session)
            parts = []
            for start in range(0, len(x), batch_size):
                # Kernels round by shape. In whole batches, a row gives one result in any call.
                feeds = {self.input: x[np.arange(start, start + batch_size) % len(x)]}
                run = checker.prepare([Request("the prediction", self.output, feeds)], None)
                parts += runner.run(run.signature, run.values)
        return np.concatenate(parts)[: len(x)]


class NetworkHook(BuiltinHook):
    """Copies the `network` out of the training session, for a model of one output."""

    state_key = "NetworkHook"
    network: Network

    def end(self, session: v1.Session) -> None:
        assert self.run.model is not None
        self.network = _network_of(
            ServingGraph(self.run.model, session, eval_feeds(self.runtime, 0))
        )


def _network_of(serving: ServingGraph) -> Network:
    (features,) = serving.signature.inputs.values()
    (output,) = serving.signature.outputs.values()
    variables = serving.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    return Network(
        graph=serving.graph.as_graph_def().SerializeToString(),
        weights={tensor.name: value for tensor, value in serving.values.items()},
        initializers=[variable.initializer.name for variable in variables],
        setup=serving.setup.name,
        input=features.name,
        output=output.name,
    )
