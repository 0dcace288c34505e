"""Ways to train one model, each giving seconds a step once warm. TensorFlow loads on first use."""

import importlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import monitrain as mt

_WARM_STEPS = 5
_LONG_WARM_STEPS = {"mlp_2017": 3000}  # Past the step from which the Trainer compiles.


def seconds_of(step: Callable[[], Any], budget: float) -> float:
    """The median of as many steps as fit `budget`, and at least three."""
    began, times = time.perf_counter(), []
    for number in itertools.count():
        start = time.perf_counter()
        step()
        if number == 1:  # The first steps prepare the run.
            began = time.perf_counter()
        times += [time.perf_counter() - start] if number > 1 else []
        if len(times) >= 3 and time.perf_counter() - began > budget:
            break
    return statistics.median(times)


def in_torch(name: str, budget: float) -> float | None:
    from benchmarks.research import torch_models

    make = getattr(torch_models, name, None)
    return make and seconds_of(make(), budget)


def in_session(name: str, budget: float, ours: bool) -> float:
    v1, make = _load(name)
    kind = mt.MonitoredTrainingSession if ours else v1.train.MonitoredTrainingSession
    with v1.Graph().as_default(), tempfile.TemporaryDirectory() as directory:
        model, data = make()
        batches, hooks = (
            itertools.cycle(_batches(model, data)),
            [v1.train.NanTensorHook(model.loss)],
        )
        with kind(checkpoint_dir=directory, hooks=hooks) as session:
            return seconds_of(lambda: session.run(model.train_op, next(batches)), budget)


def in_trainer(name: str, budget: float, **options: Any) -> float:
    v1, make = _load(name)
    with v1.Graph().as_default():
        _, data = make()
    warm = _LONG_WARM_STEPS.get(name, _WARM_STEPS)
    times: dict[int, float] = {}

    class Clock(mt.hooks.Hook):
        def after_run(self, run_context: Any, run_values: Any) -> None:
            if self.run.step >= warm:
                times[self.run.step] = time.perf_counter()
            if len(times) > 3 and times[self.run.step] - times[min(times)] > budget:
                self.run.request_stop()

    with tempfile.TemporaryDirectory() as directory:
        size = 1 if data is None else len(data["x"]) // 16
        options |= {"run_dir": directory, "batch_size": size, "last_step": 10**7, "progress": False}
        clock = Clock(every_steps=500 if name in _LONG_WARM_STEPS else _WARM_STEPS)
        mt.Trainer(lambda: make()[0], mt.Config(**options), hooks=[clock]).train(data)
    spans = itertools.pairwise(times.items())
    return statistics.median(
        (end - start) / (last - first) for (first, start), (last, end) in spans
    )


def arithmetic_limit(name: str, budget: float) -> float:
    """The step's products and convolutions, at the speed of one large matrix product."""
    v1, make = _load(name)
    with v1.Graph().as_default(), v1.Session() as session:
        matrix = v1.Variable(v1.random.uniform([2048, 2048]))
        product = v1.matmul(matrix, matrix)[0, 0]
        session.run(matrix.initializer)
        rate = 2 * 2048**3 / seconds_of(lambda: session.run(product), budget / 4)
    return _multiply_adds(v1, make) * 2 / rate


def _multiply_adds(v1: Any, make: Callable[[], Any]) -> float:
    """Counted from a trace, which has every op that ran, in loops too, with its real shapes."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with v1.Graph().as_default() as graph, v1.Session(config=config) as session:
        model, data = make()
        session.run(v1.global_variables_initializer())
        options, trace = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), v1.RunMetadata()
        session.run(model.loss, _batches(model, data)[0], options, trace)
    ops, total = {op.name: op for op in graph.get_operations()}, 0
    for node in (node for device in trace.step_stats.dev_stats for node in device.node_stats):
        op = ops.get(node.node_name)
        if op is not None and ("MatMul" in op.type or op.type.startswith("Conv2D")):
            made = v1.TensorShape(node.output[0].tensor_description.shape).num_elements()
            shape = op.inputs[1].shape.as_list()
            if op.type == "Conv2DBackpropInput":
                _, high, wide, _ = op.get_attr("strides")
                total += made * shape[0] * shape[1] * shape[3] / (high * wide)
            elif op.type == "Conv2D":
                total += made * shape[0] * shape[1] * shape[2]
            else:
                flipped = any(op.node_def.attr[attr].b for attr in ("transpose_b", "adj_y"))
                total += made * shape[-1 if flipped else -2]
    return 3 * total  # Each product has two more in the gradient.


def _load(name: str) -> tuple[Any, Callable[[], Any]]:
    mt.tf1.enable()
    from monitrain.compiler.fusion import payoff

    # Time the steady state. A real job first takes some hundreds of steps unfused.
    payoff.FIRST_LOOK = payoff.PATIENCE = 0
    stock = importlib.import_module("tensorflow._api.v2.compat.v1")
    return stock, getattr(importlib.import_module("benchmarks.research.models"), name)


def _batches(model: Any, data: Any) -> list[dict[Any, Any]]:
    size = 1 if data is None else len(data["x"]) // 16
    starts = range(0, 16 * size, size)
    return [{key: data[name][i : i + size] for name, key in model.inputs.items()} for i in starts]
