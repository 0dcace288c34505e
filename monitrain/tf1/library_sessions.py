"""Gives the program's settings and the passes to the sessions that libraries make for themselves.

With oneDNN on and no passes, Keras would run some convolutions many times slower than stock.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager import context
from tensorflow.python.training import evaluation

from monitrain.tf1 import settings
from monitrain.tf1.extra import keras_package


class _Overlay:
    """Stands for `base`, but for the attributes given."""

    def __init__(self, base: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def take_over_tensorflow() -> None:
    """For mixed precision in every session, and for an Estimator's `evaluate`."""
    stock = BaseSession.__init__

    @functools.wraps(stock)
    def start(self: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
        if settings.read().mixed_precision:
            from monitrain.compiler.precision import with_mixed_precision

            config = with_mixed_precision(config or context.context().config)
        stock(self, target, graph, config)

    BaseSession.__init__ = start
    evaluation.monitored_session = _with_our_creator(evaluation.monitored_session)


def take_over_estimator() -> None:
    """For `predict`."""
    module: Any = importlib.import_module("tensorflow_estimator.python.estimator.estimator")
    compat = module.tf.compat
    v1 = _Overlay(compat.v1, train=_with_our_creator(compat.v1.train))
    module.tf = _Overlay(module.tf, compat=_Overlay(compat, v1=v1))


def take_over_keras() -> None:
    """For `fit`, `evaluate`, `predict` and `backend.function`, which never call `Session.run`."""
    function = importlib.import_module(f"{keras_package()}.src.backend").GraphExecutionFunction
    stock = function._make_callable

    def make_callable(self: Any, arrays: Any, symbols: Any, values: Any, session: Any) -> None:
        make = functools.partial(_fast_callable, session)
        stock(self, arrays, symbols, values, _Overlay(session, _make_callable_from_options=make))
        self._session = session

    function._make_callable = make_callable


def _with_our_creator(module: Any) -> _Overlay:
    def create(*args: Any, **kwargs: Any) -> Any:
        from monitrain.tf1.sessions import ChiefSessionCreator

        return ChiefSessionCreator(*args, **kwargs)

    return _Overlay(module, ChiefSessionCreator=create)


def _fast_callable(session: Any, request: Any) -> Callable[..., list[Any]]:
    """What a session makes of a `CallableOptions`, with the passes applied where they can be."""
    from monitrain.compiler.runner import Runner
    from monitrain.graph import Signature

    plain = functools.cache(lambda: session._make_callable_from_options(request))
    is_usual = all(":" in name for name in request.fetch) and not request.tensor_connection
    if not (is_usual and settings.read().fast) or request.HasField("run_options"):
        return plain()
    find = session.graph.as_graph_element
    feeds = tuple(map(find, request.feed))
    signature = Signature(feeds, tuple(map(find, [*request.fetch, *request.target])))
    runner = Runner(session, plain_run=lambda fetches, fed, *_: plain()(*fed.values()))

    @functools.lru_cache(maxsize=1024)
    def fit(shapes: tuple[tuple[int, ...], ...]) -> bool:
        """Keras may feed any shape, and the passes rely on those that the graph declares."""
        pairs = zip(feeds, shapes, strict=True)
        return all(feed.shape.is_compatible_with(shape) for feed, shape in pairs)

    def call(*values: Any, run_metadata: Any = None) -> list[Any]:
        if run_metadata is None and fit(tuple(value.shape for value in values)):
            return runner.run(signature, values)[: len(request.fetch)]
        return plain()(*values, run_metadata=run_metadata)

    return call
