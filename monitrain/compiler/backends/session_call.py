"""One signature as a call that the session has prepared, with the passes applied."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import Endpoints, PreparedRun, session_config
from monitrain.compiler import costs, passes
from monitrain.compiler.draft import Draft
from monitrain.compiler.fusion import FUSED, Fed, Fusion
from monitrain.compiler.step import Shapes
from monitrain.graph import Signature, op_of

logger = logging.getLogger("monitrain")

Call: TypeAlias = Callable[[Sequence[Any], tf.compat.v1.RunMetadata | None], list[Any]]

_MAX_COPIED = 250_000  # Elements. `Session.run` is slower to call, but hands results over uncopied.
_SMALL_RUNS = 50  # In a row, before a run that was expected to give large results is prepared.
_SESSION_HANDLE_OPS = {"GetSessionHandle", "GetSessionHandleV2", "GetSessionTensor"}


def supports(signature: Signature, graph: tf.Graph) -> bool:
    """False for what only `Session.run` converts, or refuses in the right words."""
    ops = [op_of(fetch) for fetch in signature.fetches]
    users = [op for feed in signature.feeds if feed.dtype == tf.string for op in feed.consumers()]
    return (
        not set(signature.fetches) <= set(signature.feeds)
        and all(op.graph is graph and graph.is_fetchable(op) for op in ops)
        and all(feed.graph is graph and graph.is_feedable(feed) for feed in signature.feeds)
        and not any(op.type in _SESSION_HANDLE_OPS for op in ops + users)
    )


def _or_else(plain: Any, choose: Callable[..., Any], *arguments: Any) -> Any:
    """A fault in choosing a faster form must not stop a correct program."""
    try:
        return choose(*arguments)
    except Exception as error:
        logger.warning("Running the ops as written, as no faster form could be chosen: %r", error)
        return plain


class SessionCall:
    """The prepared forms of one signature: one for each choice of passes that its shapes make."""

    def __init__(self, session: tf.compat.v1.Session, signature: Signature) -> None:
        self._session, self._config = session, session_config(session)
        self._fetches = [session.graph.as_graph_element(fetch) for fetch in signature.fetches]
        fed = set(signature.feeds)
        computed = [fetch for fetch in dict.fromkeys(self._fetches) if fetch not in fed]
        self._tensors = [fetch for fetch in computed if not isinstance(fetch, tf.Operation)]
        targets = [fetch for fetch in computed if isinstance(fetch, tf.Operation)]
        self._run = Signature(signature.feeds, (*self._tensors, *targets))
        run, feeds = self._run, signature.feeds
        self._offered = offered = passes.candidates(self._run, self._config)
        self._choose = functools.lru_cache(maxsize=1024)(
            lambda fed: _or_else(
                (), passes.choose, run, offered, dict(zip(feeds, fed, strict=True))
            )
        )
        self._fusion: Fusion | None = Fusion(session, self._run, self._config)
        self._calls: dict[Hashable, Call | None] = {}
        self._small_runs = 0

    def prepared(self, values: Sequence[Any], options: bytes) -> Call | None:
        """The call for these values and serialised `RunOptions`. None if `Session.run` is best."""
        fed = tuple(map(np.shape, values))
        work = self._choose(fed) if self._offered else ()
        if (fusion := self._fusion) and self._is_due(fusion, kind := fusion.describe(values, fed)):
            if (kind, options, FUSED) not in self._calls:
                self._calls[kind, options, FUSED] = self._prepare_fused(fusion, work, kind, options)
            if call := self._calls[kind, options, FUSED]:
                return call
        if options and not work:
            return None
        if (work, options) not in self._calls:
            shapes = dict(zip(self._run.feeds, fed, strict=True))
            self._calls[work, options] = self._prepare(work, shapes, options)
        return self._calls[work, options]

    def note_results(self, results: Sequence[Any]) -> None:
        """Call it after each plain run, as the graph may not tell how large the results are."""
        is_small = sum(getattr(result, "size", 1) for result in results) <= _MAX_COPIED
        self._small_runs = self._small_runs + 1 if is_small else 0
        if self._small_runs == _SMALL_RUNS:
            self._calls.pop(((), b""), None)

    def _prepare(self, work: passes.Work, shapes: Shapes, options: bytes) -> Call | None:
        session, run = self._session, self._run
        may_be_large = not work and self._small_runs < _SMALL_RUNS
        if may_be_large and costs.elements(self._tensors, shapes) > _MAX_COPIED:
            return None
        inline = not (options or session.sess_str) and costs.runs_inline(run, shapes, self._config)
        prepare = functools.partial(PreparedRun, session, inline=inline, options=options)
        if work:
            try:
                return self._as_call(prepare(self._once(work, lambda: self._install(work))).run)
            except Exception as error:  # Nothing has run, and the user's ops can still.
                applied = ", ".join(rewriter.name for rewriter, _ in work)
                logger.warning("Running the ops as written, without %s: %s", applied, error)
        return self._as_call(prepare(Endpoints.of(run.feeds, run.fetches)).run)

    def _is_due(self, fusion: Fusion, fed: Fed) -> bool:
        if (due := _or_else(None, fusion.is_due, fed)) is None:
            self._fusion = None
        return bool(due)

    def _prepare_fused(
        self, fusion: Fusion, work: passes.Work, fed: Fed, options: bytes
    ) -> Call | None:
        try:
            fused = self._once((FUSED, fed), lambda: fusion.install(fed, work))
            return fused and self._as_call(fused.prepare(self._session, options))
        except Exception as error:  # Nothing has run, and the user's ops can still.
            logger.warning("Running the ops as written, without %s: %s", FUSED, error)
            return None

    def _install(self, work: passes.Work) -> Endpoints:
        draft = Draft(self._session.graph, self._run)
        passes.apply(work, draft)
        return draft.install(self._session).endpoints(draft.feeds, draft.fetches)

    def _once(self, form: Hashable, install: Callable[[], Any]) -> Any:
        # A session keeps the ops that it is given, so it is given each rewritten run only once.
        known = vars(self._session).setdefault("_monitrain_rewritten", {})
        key = (self._run.feeds, self._run.fetches, form)
        if key not in known:
            known[key] = install()
        return known[key]

    def _as_call(self, run: Call) -> Call:
        place = {tensor: i for i, tensor in enumerate([*self._tensors, *self._run.feeds])}
        places = [place.get(fetch, -1) for fetch in self._fetches]

        def call(values: Sequence[Any], metadata: tf.compat.v1.RunMetadata | None) -> list[Any]:
            # An array from a prepared run may be the very memory of a variable, constant or feed.
            found = [v.copy() if type(v) is np.ndarray else v for v in run(values, metadata)]
            found += (*values, None)
            return [found[i] for i in places]

        return call
