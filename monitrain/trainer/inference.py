"""A plain session on saved weights, for evaluation, prediction and export."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain import checkpoints
from monitrain._tf.graph import editing
from monitrain.compiler.runner import Runner
from monitrain.config import Config
from monitrain.data import GraphInput, open_source
from monitrain.errors import UsageError
from monitrain.graph import upstream
from monitrain.hooks.evaluation import eval_feeds, required_inputs
from monitrain.measures import measures
from monitrain.runtime.entry import HookEntry, is_known
from monitrain.runtime.evaluator import Evaluator, Feeds, Pass, batches_of
from monitrain.trainer.program import Program
from monitrain.trainer.scaffolding import Scaffold


class Inference:
    """Kept between calls, so that only the first pays for the session and the restore."""

    def __init__(
        self, program: Program, hooks: Sequence[Any], config: Config, session_config: Any
    ) -> None:
        self.program, self._config = program, config
        self._runtime = program.new_runtime(None)
        for hook in hooks:
            self._runtime.add_hook(hook)
        self._loaders = _loaders(program, hooks)
        with editing(program.graph):
            for loader in () if program.begun else self._loaders:
                loader.begin(self._runtime)
            self._scaffold = Scaffold(program, config).finalize()
        self.session = v1.Session(graph=program.graph, config=session_config)
        self.runner = Runner(self.session)
        self._passes: dict[Any, Any] = {}
        self._loaded: Any = None
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self.runner.close()
        self.session.close()

    def initialise(self) -> None:
        """Take the weights that a new run would start with."""
        if self._loaded is None:
            self.session.run(self._scaffold.init_op, self._scaffold.init_feed_dict)
            self._scaffold.init_fn(self.session)
            self._set_up()
            self._loaded = "initial"

    def load(self, directory: str, which: str | int, *, hook_state: bool) -> None:
        wanted = checkpoints.find_checkpoint(directory, which)
        identity = (wanted.prefix, tf.io.gfile.stat(wanted.prefix + ".index").mtime_nsec)
        if self._loaded == identity:
            return
        found = self._restore(directory, which)
        if self._loaded is None:
            self._set_up()
            if self._loaders:  # Whatever else they set, the checkpoint's values stand.
                self._restore(directory, found.step)
        self._loaded = identity
        self._runtime.state.set_step(found.step)
        feeders = [
            k for k, hook in self._runtime.hooks.items() if getattr(hook, "eval_feeds", None)
        ]
        if feeders and hook_state:  # What they feed may depend on it.
            self._runtime.restored = found.state().get("hooks", {})
            for key in feeders:
                self._runtime.restore_hook(key)

    def _restore(self, directory: str, which: str | int) -> checkpoints.Checkpoint:
        with editing(self.program.graph):
            return checkpoints.load(self.session, directory, which, self._scaffold.saver)

    def _set_up(self) -> None:
        self.session.run(self._scaffold.local_init_op)
        self._runtime.session = self.session
        for loader in self._loaders:
            loader.call("after_create_session", self.session, v1.train.Coordinator())

    def feeds(self, batch: int = 0) -> Feeds:
        return eval_feeds(self._runtime, batch)

    def evaluate(self, data: Any, limit: int | None) -> dict[str, Any]:
        model = self.program.model
        metrics = measures(model.loss, model.metrics)
        with self._reading(Evaluator, metrics, data, limit, "evaluation") as (evaluator, batches):
            return evaluator.evaluate(self.session, self.runner, batches, self.feeds)

    def predict(self, data: Any, limit: int | None) -> dict[str, np.ndarray]:
        outputs = self.program.model.outputs
        if not outputs:
            raise UsageError(
                'There is nothing to predict. Give the Model outputs={"name": tensor}.'
            )
        fetches = list(outputs.values())
        with (
            self._reading(Pass, fetches, data, limit, "prediction") as (predictor, batches),
            predictor.harmless(self.session),
        ):
            rows = [results for _, results in predictor.results(self.runner, batches, self.feeds)]
        columns = zip(*rows, strict=True)
        return {name: _joined(name, parts) for name, parts in zip(outputs, columns, strict=True)}

    def variables(self) -> dict[str, np.ndarray]:
        variables = self.program.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        values = self.session.run(variables)
        return {v.op.name: np.array(value) for v, value in zip(variables, values, strict=True)}

    @contextlib.contextmanager
    def _reading(
        self, kind: type[Pass], fetches: Any, data: Any, limit: int | None, role: str
    ) -> Iterator[tuple[Any, Iterable[Feeds]]]:
        program, inputs = self.program, self.program.model.inputs
        flat = program.checker.flatten(fetches)
        with contextlib.ExitStack() as stack:
            if data is None:
                first: Feeds = {}
                batches: Iterable[Feeds] = itertools.islice(itertools.repeat(first), limit)
            else:
                source = open_source(data, batch_size=self._config.batch_size, role=f"{role} data")
                stack.callback(source.close)
                required = required_inputs(inputs, flat, self.feeds(), program.checker)
                source.bind(list(inputs), required=required)
                if not (peeked := source.peek(1)):
                    raise UsageError(f"The {role} data is empty.")
                first = {inputs[name]: value for name, value in peeked[0].items()}
                batches = batches_of(source, inputs, limit)
            key = (role, frozenset(map(id, first)))
            if key not in self._passes:
                self._passes[key] = self._make_pass(kind, fetches, [*first, *self.feeds()], role)
            made, graph_input = self._passes[key]
            if data is None and not made.readers:
                raise made.problems(first, self.feeds()) or UsageError(
                    f"The {role} needs data: the graph reads no input of its own."
                )
            if made.readers:
                graph_input.start(self.session, None, epochs=1)
                stack.callback(graph_input.next_epoch, self.session)
                self._start_queues(stack)
            yield made, batches

    def _make_pass(self, kind: type[Pass], fetches: Any, fed: list[Any], role: str) -> Any:
        checker = self.program.checker
        with editing(self.program.graph):
            tensors = [tensor for key in fed for tensor in checker.resolve(key)]
            graph_input = GraphInput(checker.flatten(fetches), tensors)
            return kind(fetches, fed, checker, f"the {role}"), graph_input

    def _start_queues(self, stack: contextlib.ExitStack) -> None:
        if self.program.graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
            coord = v1.train.Coordinator()
            with self.program.graph.as_default():
                v1.train.start_queue_runners(self.session, coord)
            stack.callback(self.close)  # A closed queue cannot be opened again.
            stack.callback(coord.join)
            stack.callback(coord.request_stop)


def _loaders(program: Program, hooks: Sequence[Any]) -> list[HookEntry]:
    """The hooks that may have to set up variables which are read but are in no checkpoint."""
    model, graph = program.model, program.graph
    wanted = program.checker.flatten([measures(model.loss, model.metrics), dict(model.outputs)])
    kinds = (v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.METRIC_VARIABLES)
    known = {variable.op for kind in kinds for variable in graph.get_collection(kind)}
    read = (op for op in upstream(wanted) if op.type in ("VarHandleOp", "VariableV2"))
    members = [HookEntry(hook, "") for hook in hooks] if set(read) - known else []
    return [
        member
        for member in members
        if member.overrides("after_create_session") and not is_known(member.hook)
    ]


def _joined(name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Batches one after another; a scalar output gives one value for each batch."""
    shapes = {np.shape(part)[1:] for part in parts}
    if len(shapes) > 1:
        raise UsageError(
            f"The output {name!r} has rows of different shapes, {sorted(shapes)[:2]}, so they make "
            "no single array. Call predict on each batch."
        )
    return np.concatenate([np.atleast_1d(part) for part in parts])
