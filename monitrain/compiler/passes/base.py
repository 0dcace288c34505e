"""`Pass`: what a faster form of some ops has to provide."""

import abc
from collections.abc import Collection, Sequence

import tensorflow as tf

from monitrain.compiler.costs import has_accelerator
from monitrain.compiler.draft import Draft
from monitrain.compiler.step import Shapes


class Pass(abc.ABC):
    """Replaces ops by others that give the same values, to rounding, in less time.

    Attributes:
        name: What a plan lists, in a few plain words.
        op_types: The types of op that `wants` is asked about. A run with none pays nothing.
        is_minor: Whether it saves only microseconds an op, so that a few do not pay for a draft.
    """

    name: str
    op_types: Collection[str]
    is_minor = False

    def suits(self, config: tf.compat.v1.ConfigProto) -> bool:
        """Whether the pass is for a session like this. By default, one that has only a CPU."""
        return not has_accelerator(config)

    @abc.abstractmethod
    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        """Whether to replace this op of the user's graph in a run that is fed `shapes`.

        Called again for each new set of shapes, so it should be quick: see `costs.sizes`. For a
        resume to be exact, the answer must follow from the graph and the shapes alone.
        """

    @abc.abstractmethod
    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        """Replace `ops`, the draft's copies of those that were wanted and that it still needs.

        Called once for each set of wanted ops, with the draft's graph as the default. The result
        serves all shapes that lead to that set, so it may rely only on the graph's static shapes.
        It must leave the random ops in place.
        """
