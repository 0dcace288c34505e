"""The branches of v1 conds: which a flag such as `training` settles, and what lies in the rest."""

from collections.abc import Collection, Iterable, Mapping

import tensorflow as tf

from monitrain.graph import MERGES, SWITCHES, Fetch

Flags = Mapping[tf.Tensor, bool]

_KEEP_VALUE = ("Identity", "Squeeze", "StopGradient", "PlaceholderWithDefault")


class Branches:
    """What is known of the conds among `units` before the run.

    Args:
        flags: The values of some of the run's feeds.
        feeds: All of them.
        verbatim: The ops whose results are left to the run.

    Attributes:
        values: The booleans that follow from the flags and from constants.
        taken: For each Switch that those settle, its output that has a value.
        dead: The ops and tensors in the branches that they rule out.
        conditional: Those that are there only if the run takes some branch.
    """

    def __init__(
        self,
        units: Iterable[list[tf.Operation]],
        flags: Flags | None = None,
        feeds: Collection[tf.Tensor] = (),
        verbatim: Collection[tf.Operation] = (),
    ) -> None:
        self.values = dict(flags or {})
        self.taken: dict[tf.Operation, tf.Tensor] = {}
        self.dead: set[Fetch] = set()
        self._feeds, self._verbatim = feeds, verbatim
        self._inside: dict[Fetch, frozenset[tuple[tf.Tensor, int]]] = {}
        for unit in units:
            self._add(unit)
        self.conditional = {part for part, inside in self._inside.items() if inside}

    def _add(self, unit: list[tf.Operation]) -> None:
        op = unit[0] if len(unit) == 1 else None
        before = [part for each in unit for part in (*each.inputs, *each.control_inputs)]
        made = [t for each in unit for t in (each, *each.outputs) if t not in self._feeds]
        live = [part for part in before if part not in self.dead]
        merges = op is not None and op.type in MERGES
        if op is not None and merges:
            is_dead = self.dead.issuperset(op.inputs)
        else:
            is_dead = len(live) < len(before) and unit[0].type != "ControlTrigger"
        if is_dead:
            self.dead.update(made)
            return
        sets = [self._inside.get(part, frozenset()) for part in live] or [frozenset()]
        inside = frozenset.intersection(*sets) if merges else frozenset.union(*sets)
        self._inside.update(dict.fromkeys(made, inside))
        if op is None:
            return
        is_free = not inside and op not in self._verbatim
        can_pass = not (op.type == "RefSwitch" and op.control_inputs)  # Waiting would read it.
        if op.type in SWITCHES and is_free and can_pass and op.inputs[1] in self.values:
            side = int(self.values[op.inputs[1]])
            self.taken[op] = op.outputs[side]
            self.dead.add(op.outputs[1 - side])
        elif op.type in SWITCHES:
            self._inside.update((t, inside | {(op.inputs[1], i)}) for i, t in enumerate(op.outputs))
        if is_free and (value := self._value(op)) is not None:
            self.values.setdefault(self.taken.get(op, op.outputs[0]), value)

    def _value(self, op: tf.Operation) -> bool | None:
        """The one boolean that `op` gives, if it is known and waits for nothing but another."""
        kinds = [(tensor.dtype, tensor.shape.rank or 0) for tensor in op.outputs[:1]]
        if kinds != [(tf.bool, 0)] or any(tensor in self._feeds for tensor in op.outputs):
            return None
        if not all(
            other.outputs and other.outputs[0] in self.values for other in op.control_inputs
        ):
            return None
        if op.type == "Const":
            return bool(tf.get_static_value(op.outputs[0]))
        if not op.inputs or (given := self.values.get(op.inputs[0])) is None:
            return None
        if op.type == "LogicalNot":
            return not given
        return given if op.type in _KEEP_VALUE or op in self.taken else None
