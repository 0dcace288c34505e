"""Faster forms of ops, for every run that a `Runner` prepares.

To add one, write a `Pass` in a file of its own and list it in `PASSES`.
"""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.compiler import precision
from monitrain.compiler.core import Core
from monitrain.compiler.draft import Draft, keeps_numbers
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms import FORMS
from monitrain.compiler.passes.idle_dropout import IdleDropout
from monitrain.compiler.passes.loop_gradients import LoopGradients
from monitrain.compiler.passes.sparse_adam import SparseAdam
from monitrain.compiler.step import Shapes
from monitrain.graph import Frames, Signature, changes_state, draws, op_of, upstream, walk

# In the order in which they are applied.
PASSES: list[Pass] = [*FORMS, LoopGradients(), IdleDropout(), SparseAdam()]

_OPS_PER_MINOR = 50  # One op of a minor pass pays for drafting this many.
_MOST_OPS_FOR_MINOR = 1500  # Drafting more would slow a short job by over half a second.

Work: TypeAlias = tuple[tuple[Pass, tuple[tf.Operation, ...]], ...]  # Passes, each with its ops.


def candidates(signature: Signature, config: tf.compat.v1.ConfigProto) -> Work:
    """The ops that each pass may want, whatever the shapes."""
    found = [(p, [op for op in signature.ops if op.type in p.op_types]) for p in PASSES]
    found = [(p, ops) for p, ops in found if ops and p.suits(config)]
    if not found:
        return ()
    fixed = {*filter(draws, signature.ops), *tied_to_random_ops(signature)}
    # The session drops the gradients that are only waited for, unless they become calls.
    effects = (op for op in signature.ops if is_stateful(op) or changes_state(op))
    read = walk([*map(op_of, signature.fetches), *effects], lambda op: [t.op for t in op.inputs])
    fixed |= {op for op in signature.ops if op not in read}
    return tuple((p, tuple(op for op in ops if op not in fixed)) for p, ops in found)


def tied_to_random_ops(signature: Signature) -> set[tf.Operation]:
    """The ops that the seeded random ops, which stay the user's, cannot be parted from.

    A session can connect an op to new inputs outside v1 loops, and never to new ops to wait for.
    """
    random, frames = list(filter(keeps_numbers, signature.ops)), Frames()
    awaited = [other for op in random for other in op.control_inputs]
    inputs = [tensor for op in random if frames.enter_of(op) for tensor in op.inputs]
    return set(upstream([*awaited, *inputs], signature.feeds))


def choose(run: Signature, offered: Work, shapes: Shapes) -> Work:
    """The part of `offered` that the passes want for these shapes."""
    wanted = ((p, tuple(op for op in ops if p.wants(op, shapes))) for p, ops in offered)
    work = tuple((p, ops) for p, ops in wanted if ops)
    if any(p.is_minor for p, _ in work) and not _pays(work, Core.of(run).run.ops):
        return tuple((p, ops) for p, ops in work if not p.is_minor)
    return work


def _pays(work: Work, core: Collection[tf.Operation]) -> bool:
    """Whether the minor passes are worth a draft, or get one anyway. Hooks' ops do not count."""
    inside = [p for p, ops in work for op in ops if op in core]
    most = min(len(inside) * _OPS_PER_MINOR, _MOST_OPS_FOR_MINOR)
    return len(core) <= most or not all(p.is_minor for p in inside)


def names(
    runs: Sequence[Signature], shapes: Shapes, config: tf.compat.v1.ConfigProto
) -> tuple[str, ...]:
    """The passes that apply to any of `runs`."""
    chosen = {p for run in runs for p, _ in choose(run, candidates(run, config), shapes)}
    mixed = (precision.NAME,) if precision.is_mixed(config) else ()
    return (*(p.name for p in PASSES if p in chosen), *mixed)


def apply(work: Work, draft: Draft) -> None:
    """Do `work`, which names the user's ops, on their copies."""
    with draft.graph.as_default():
        for rewriter, ops in work:
            needed = draft.ops()
            if left := [copy for op in ops for copy in draft.copies_of(op) if copy in needed]:
                rewriter.rewrite(draft, left)
