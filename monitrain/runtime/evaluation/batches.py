"""Opens the data of an evaluation or a prediction, and checks it against the model."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from monitrain.data import Source, open_source
from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker
from monitrain.graph import PLACEHOLDERS, Fetch, upstream
from monitrain.runtime.evaluation.setup import Feeds, Setup

logger = logging.getLogger("monitrain")

_QUIET_SECS = 30.0


@dataclasses.dataclass(frozen=True)
class Batches:
    """Feeds by tensor. They are empty, and have no end of their own, where there is no data.

    Attributes:
        samples: Those worth trying before a long run: the first, and the uneven last of arrays.
        all: Every batch, to be read once.
        limit: The most that `all` holds.
    """

    samples: Sequence[Feeds]
    all: Iterable[Feeds]
    limit: int | None

    def trial(self) -> "Batches":
        return Batches(self.samples, self.samples, len(self.samples))


@contextlib.contextmanager
def open_batches(
    data: Any, fetches: Sequence[Fetch], setup: Setup, limit: int | None, session_config: Any
) -> Iterator[Batches]:
    """The batches of `data`, which must have all the inputs that `fetches` need."""
    if limit is not None and limit < 1:
        raise UsageError(f"max_batches={limit!r} is not valid: it must be 1 or more.")
    if data is None:
        yield Batches([{}], _limited(itertools.repeat({}), limit, setup), limit)
        return
    role = setup.data_name
    options = {"batch_size": setup.batch_size, "session_config": session_config}
    with contextlib.closing(open_source(data, role=role, **options)) as source:
        if source.endless and limit is None:
            raise endless_error(f"The {role}", setup)
        inputs = setup.inputs
        if inputs and all(isinstance(key, str) and ":" not in key for key in source.arrays or ()):
            required = required_inputs(inputs, fetches, setup.feeds(0), setup.checker)
            source.bind(inputs, required=required)

        def by_tensor(batch: Feeds) -> Feeds:
            return {inputs.get(key, key): value for key, value in batch.items()}

        if not (samples := list(map(by_tensor, source.samples()))):
            raise UsageError(f"The {role} is empty.")
        batches: Iterable[Feeds] = map(by_tensor, _consumed(source))
        yield Batches(samples, _limited(batches, limit, setup, source.total_batches), limit)


def required_inputs(
    inputs: Mapping[str, Any], fetches: Iterable[Any], fed: Collection[Any], checker: FeedChecker
) -> list[str]:
    """The inputs that `fetches` need and that nothing but the data can provide."""
    parts = {name: checker.resolve(key) for name, key in inputs.items()}
    ops = upstream(fetches, [tensor for key in fed for tensor in checker.resolve(key)])
    return [
        name
        for name, tensors in parts.items()
        if any(tensor.op.type in PLACEHOLDERS and tensor.op in ops for tensor in tensors)
    ]


def endless_error(what: str, setup: Setup) -> UsageError:
    return UsageError(
        f"{what} repeats for ever, so {setup.owner} would never end. Give it an end, as by "
        f"dropping repeat(), or pass {limit_option(setup)}."
    )


def limit_option(setup: Setup) -> str:
    is_scheduled = setup.during_training and setup.runtime.model
    return "max_batches" + (" (for eval_data, Config's eval_max_batches)" if is_scheduled else "")


def _consumed(source: Source) -> Iterator[Feeds]:
    while batches := source.peek(1):
        source.advance(1)
        yield batches[0]


def _limited(
    batches: Iterable[Feeds], limit: int | None, setup: Setup, length: int | None = None
) -> Iterator[Feeds]:
    """The first `limit` batches. Where no end is known, it says so ever more rarely."""
    if limit is not None or length is not None:
        yield from itertools.islice(batches, limit)
        return
    start, quiet_secs = time.monotonic(), _QUIET_SECS
    for count, batch in enumerate(batches):
        if time.monotonic() - start > quiet_secs:
            quiet_secs *= 2
            logger.warning(
                "The %s has given %d batches and is still going. If it has no end, pass %s.",
                *(setup.data_name, count, limit_option(setup)),
            )
        yield batch
