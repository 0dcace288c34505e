"""Feed validation inside a stock session."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tensorflow.compat import v1

from monitrain.feeds import Request
from monitrain.runtime.driver import labels
from monitrain.runtime.global_step import add_step_reads
from monitrain.runtime.stock import StockAdapter


class FeedValidatorHook(StockAdapter):
    """Calls each child once a run and checks everyone's feeds and fetches before it starts.

    Hooks that are listed beside it, or that the session adds, are checked too.

    Args:
        hooks: The children.
        check_feeds: "error" refuses a bad run, "warn" logs the problem, "off" does neither.
        feed_rules: Functions from the run's feeds to a complaint or None.
    """

    def __init__(
        self,
        hooks: Iterable[Any] = (),
        *,
        check_feeds: str = "error",
        feed_rules: Iterable[Callable[..., str | None]] = (),
    ) -> None:
        hooks = list(hooks)
        super().__init__(list(flatten(hooks)), check_feeds, [*feed_rules, *rules_of(hooks)])
        self.results: list[Any] = []

    def begin(self) -> None:
        super().begin()
        add_step_reads(v1.get_default_graph())

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        super().after_create_session(session, coord)
        if not isinstance(session.run, _RunInterceptor):
            session.run = _RunInterceptor(session.run)
        self._interceptor = session.run

    def before_run(self, run_context: Any) -> Any:
        request = self.ask_hooks(run_context)
        self._interceptor.waiting[self] = None
        return request.options and v1.train.SessionRunArgs(None, None, request.options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.tell_hooks(run_values, self.results)


class _RunInterceptor:
    """Stands in for the raw session's `run`, where all hooks' requests meet, to hand the run to
    the stepper.
    """

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run
        self.waiting: dict[FeedValidatorHook, None] = {}
        self._labels: dict[tuple[int, ...], list[str]] = {}

    def __call__(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        if not (self.waiting and type(fetches) is dict and "caller" in fetches):
            return self._run(fetches, feed_dict, options, run_metadata)
        validators, self.waiting = list(self.waiting), {}
        caller = validators[0].request.requests[0]
        others = [hook for hook in fetches if not isinstance(hook, str)]
        named = zip(self._name(others), others, strict=True)
        requests = [caller, *(Request(name, fetches[hook], None) for name, hook in named)]
        if feed_dict and feed_dict is not caller.feed_dict:
            own = caller.feed_dict or ()
            added = {key: value for key, value in feed_dict.items() if key not in own}
            requests.append(Request("a hook outside FeedValidatorHook", None, added))
        starts = []
        for validator in validators:
            starts.append(len(requests) - 1)
            requests += validator.request.requests[1:]
        stepper = validators[0].stepper
        prepared = stepper.checker.prepare(requests, validators[0].request.step)
        results = stepper.run([prepared], options, run_metadata)
        for validator, start in zip(validators, starts, strict=True):
            validator.results = results[start:]
        return dict(zip(["caller", *others], results, strict=False))

    def _name(self, hooks: Sequence[Any]) -> list[str]:
        key = tuple(map(id, hooks))
        if key not in self._labels:
            self._labels[key] = labels(hooks)
        return self._labels[key]


def flatten(hooks: Iterable[Any]) -> Iterator[Any]:
    """The hooks, with each validator replaced by its children."""
    for hook in hooks:
        yield from hook.hooks if isinstance(hook, FeedValidatorHook) else [hook]


def rules_of(hooks: Iterable[Any]) -> list[Callable[..., str | None]]:
    """The feed rules of the validators among `hooks`."""
    return [r for hook in hooks if isinstance(hook, FeedValidatorHook) for r in hook.feed_rules]
