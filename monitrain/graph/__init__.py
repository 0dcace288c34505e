"""Questions about a graph that every layer asks. All walks are iterative and linear."""

import dataclasses
import functools
import os
import re
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from monitrain._tf.graph import function_def

Fetch: TypeAlias = tf.Tensor | tf.Operation

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("purelib", "stdlib")),
    os.path.dirname(tf.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
_HANDLE_CARRIERS = {"Identity", "Enter", "Switch", "RefIdentity", "RefEnter", "RefSwitch"}
_STATISTICS = re.compile(r"(moving|running)_(mean|var)")
_WRITE_PREFIXES = ("Assign", "Apply", "SparseApply", "Scatter", "CountUpTo", "StridedSliceAssign")


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """What one run feeds and fetches, flat. It hashes by identity, so it is a cheap cache key."""

    feeds: tuple[tf.Tensor, ...]
    fetches: tuple[Fetch, ...]

    @functools.cached_property
    def ops(self) -> Collection[tf.Operation]:
        """The ops that the run executes."""
        return upstream(self.fetches, self.feeds).keys()


def walk(
    roots: Iterable[tf.Operation], edges: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> dict[tf.Operation, tf.Operation | None]:
    """Map each op reached from `roots`, breadth first, to the op it was reached from."""
    reached: dict[tf.Operation, tf.Operation | None] = dict.fromkeys(roots)
    queue = list(reached)
    for op in queue:
        for other in edges(op):
            if other not in reached:
                reached[other] = op
                queue.append(other)
    return reached


def upstream(
    fetches: Iterable[Fetch], feeds: Iterable[tf.Tensor] = ()
) -> dict[tf.Operation, tf.Operation | None]:
    """Walk to every op that `fetches` need when `feeds` are fed."""
    fed = set(feeds)
    replaced = {tensor.op for tensor in fed if tensor.op.type == "Placeholder"}

    def edges(op: tf.Operation) -> list[tf.Operation]:
        data = [tensor.op for tensor in op.inputs if tensor not in fed]
        return data + [other for other in op.control_inputs if other not in replaced]

    return walk((op_of(fetch) for fetch in fetches if fetch not in fed), edges)


def op_of(fetch: Fetch) -> tf.Operation:
    return fetch if isinstance(fetch, tf.Operation) else fetch.op


def called_functions(node: Any) -> list[str]:
    """The names of the functions in a `NodeDef`'s attributes: branches, loop bodies, callees."""
    functions = (f for attr in node.attr.values() for f in (attr.func, *attr.list.func))
    return [function.name for function in functions if function.name]


def inner_nodes(op: tf.Operation) -> Iterator[Any]:
    """The `NodeDef`s inside the functions that `op` calls, at any depth."""
    if not any(attr.type in ("func", "list(func)") for attr in op.op_def.attr):
        return
    names = called_functions(op.node_def)
    for name in names:
        definition = function_def(op.graph, name)
        for node in definition.node_def if definition else ():
            yield node
            names += [callee for callee in called_functions(node) if callee not in names]


def is_write(op_type: str) -> bool:
    """Whether ops of this type change the variables they are given."""
    return op_type.removeprefix("Resource").startswith(_WRITE_PREFIXES)


def changes_state(op: tf.Operation) -> bool:
    """Whether `op`, or a function that it calls, writes to a variable."""
    return is_write(op.type) or any(is_write(node.op) for node in inner_nodes(op))


def is_statistic(variable: tf.Operation) -> bool:
    """Whether its name is that of a normalisation's moving mean or variance."""
    return bool(_STATISTICS.search(variable.name))


def writers(variable: tf.Variable) -> list[tf.Operation]:
    """The ops that may change `variable`, its initialiser and restore ops among them."""

    def users(op: tf.Operation) -> list[tf.Operation]:
        if op is not variable.op and op.type not in _HANDLE_CARRIERS:
            return []
        handles = (t for t in op.outputs if t.dtype == tf.resource or t.dtype != t.dtype.base_dtype)
        return [user for handle in handles for user in handle.consumers()]

    return list(filter(changes_state, walk([variable.op], users)))


def source_line(op: tf.Operation) -> str | None:
    """Where the user's own code made `op`, as `model.py:14`."""
    for frame in reversed(op.traceback or ()):
        if not frame.filename.startswith(_LIBRARIES):
            return f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return None


def describe(dtype: tf.DType, shape: Any) -> str:
    """A dtype and shape as `float32[?, 784]`."""
    shape = tf.TensorShape(shape)
    sizes = ["..."] if shape.rank is None else ["?" if n is None else n for n in shape.as_list()]
    return f"{dtype.base_dtype.name}[{', '.join(map(str, sizes))}]"
