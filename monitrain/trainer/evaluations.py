"""The evaluations that a Trainer makes of its `eval_data`."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from monitrain.config import Config
from monitrain.data import kept
from monitrain.data.eval_sets import named_sets
from monitrain.graph import reads_input, state_read, state_written, upstream
from monitrain.graph.averages import has_unused_averages
from monitrain.hooks.evaluation import EvalHook, EvalSetHook
from monitrain.measures import measures
from monitrain.runtime.metrics import MetricLog
from monitrain.trainer.program import Program


def evaluation_hooks(program: Program, config: Config, eval_data: Any) -> list[EvalHook]:
    """One for each set of `eval_data`, or one for an evaluation's own input inside the graph."""
    model = program.model
    fetches = program.checker.flatten(measures(model.loss, model.metrics))
    if eval_data is None and not (config.eval_every_steps and _reads_own_input(fetches, program)):
        return []
    if config.eval_averages is None and has_unused_averages(fetches):
        program.notes.append(
            "Evaluation uses the weights, and not the moving averages that the graph keeps of "
            "them. Choose with eval_averages=True or False."
        )
    options: dict[str, Any] = {
        "every_steps": config.eval_every_steps,
        "batch_size": config.batch_size,
        "max_batches": config.eval_max_batches,
        "averages": bool(config.eval_averages),
    }
    if sets := named_sets(eval_data, model.inputs):
        return [EvalSetHook(data=data, name=name, **options) for name, data in sets.items()]
    return [EvalHook(data=eval_data, **options)]


def _reads_own_input(fetches: Sequence[Any], program: Program) -> bool:
    sources = state_written(filter(reads_input, upstream(fetches)))
    training = upstream(program.checker.flatten(program.model.runs))
    return bool(sources) and sources.isdisjoint(state_read(training))


def final_metrics(log: MetricLog, evaluations: Sequence[EvalHook]) -> dict[str, float]:
    """What `Result.metrics` holds. Only those of named sets keep their prefix."""
    if not any(isinstance(hook, EvalSetHook) for hook in evaluations):
        return log.latest("eval/" if evaluations else "train/")
    latest = log.latest()
    return {k: latest[k] for hook in evaluations for k in latest if k.startswith(f"{hook.name}/")}


class KeptBatches:
    """The batches of iterators given as evaluation data, since each can be read only once."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Iterator[Any], list[Any]]] = {}

    def rereadable(self, data: Any, limit: int | None, inputs: Collection[str] = ()) -> Any:
        """`data` with a list in place of each iterator. Those of earlier calls are let go."""
        earlier, self._by_id = self._by_id, {}

        def listed(each: Any) -> Any:
            if not isinstance(each, Iterator):
                return each
            known = self._by_id.get(id(each)) or earlier.get(id(each))
            self._by_id[id(each)] = known or (each, kept(itertools.islice(each, limit)))
            return self._by_id[id(each)][1]

        sets = named_sets(data, inputs)
        return {name: listed(each) for name, each in sets.items()} if sets else listed(data)
