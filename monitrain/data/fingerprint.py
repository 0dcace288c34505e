"""A digest of all that decides what a `tf.data` pipeline gives: its ops, constants and files.

An iterator's saved state holds elements: its cache, its shuffle buffer and what it prefetched.
It may be restored only into a pipeline with the same digest. The digest is None where something
that decides the elements cannot be seen, such as Python code or a fed value.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import data as private
from monitrain._tf.graph import function_def
from monitrain.graph import PLACEHOLDERS, PYTHON_OPS, VARIABLES, walk

_UNSEEN = PYTHON_OPS | PLACEHOLDERS | VARIABLES
_UNSEEN |= {"MutableHashTableV2", "MutableDenseHashTableV2", "LoadDataset", "SqlDataset"}
_RECORD_READERS = ("TFRecordDataset", "TextLineDataset", "CSVDataset", "FixedLengthRecordDataset")
_FILE_READERS = (*_RECORD_READERS, "ReadFile", "MatchingFiles", "InitializeTableFromTextFile")
_STRING_BUILDERS = (
    "StringJoin",
    "ReduceJoin",
    "StringFormat",
    "RegexReplace",
    "StaticRegexReplace",
)
_TABLE_FILLERS = ("LookupTableImport", "InitializeTable")
_NUMBERED_ATTRS = ("metadata", "shared_name")  # They count what the process made before.


class _CannotTell(Exception):
    """Something that decides the elements cannot be seen."""


def of_ops(ops: Iterable[tf.Operation]) -> str | None:
    """The digest of the pipeline that `ops` depend on."""
    return _digest(list(ops))


def of_dataset(dataset: tf.data.Dataset) -> str | None:
    variant = tf.data.experimental.to_variant(dataset)
    return _digest([variant.op] if tf.is_symbolic_tensor(variant) else private.settings(dataset))


def _digest(pipeline: Any) -> str | None:
    digest = _Digest()
    try:
        # Another release may lay the state out otherwise, and take a missing part for an ended one.
        digest.add([tf.__version__, pipeline])
        digest.add_files()
    except _CannotTell:
        return None
    return digest.hash.hexdigest()


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._types: set[str] = set()
        self._strings: list[np.ndarray] = []
        self._builds_strings = False

    def add(self, value: Any) -> None:
        if isinstance(value, tf.Operation):
            self._add_ops(value)
        elif isinstance(value, tf.Tensor):
            if tf.is_symbolic_tensor(value) or value.dtype in (tf.resource, tf.variant):
                raise _CannotTell
            self._add_array(private.view(value))
        elif isinstance(value, private.Stage):
            self._types.add(value.op_type)
            self.add(list(value))
        elif isinstance(value, private.Function):
            self._add_function(value.graph, value.definition)
            for captured, argument in value.graph.captures:
                is_resource = captured.dtype == tf.resource
                self.add(_table_contents(captured, argument) if is_resource else captured)
        elif isinstance(value, Mapping):
            self.add(sorted(value.items()))
        elif isinstance(value, list | tuple):
            self.add(len(value))
            for item in value:
                self.add(item)
        elif isinstance(value, np.ndarray):
            self._add_array(value)
        elif isinstance(value, bytes):
            self.hash.update(b"%d:%b" % (len(value), value))
        elif isinstance(value, str | int | float | np.generic | tf.DType | tf.TypeSpec | None):
            self.add(repr(value).encode())
        else:
            raise _CannotTell

    def add_files(self) -> None:
        """Add the size and time of each file that a string in the pipeline names."""
        if not any(kind.startswith(_FILE_READERS) for kind in self._types):
            return
        has_records = any(kind.startswith(_RECORD_READERS) for kind in self._types)
        if self._builds_strings or (has_records and "ReadFile" in self._types):
            raise _CannotTell  # The files' names may be made while it runs.
        globs = any(kind.startswith("MatchingFiles") for kind in self._types)
        for text in (text for strings in self._strings for text in strings.flat):
            if text and b"\0" not in text and not text.startswith((b"http:", b"https:")):
                self.add(_file_stamps(os.fsdecode(text), globs))

    def _add_array(self, array: np.ndarray) -> None:
        self.add([str(array.dtype), array.shape])
        if array.dtype == object:
            self._strings.append(array)
            self.hash.update(np.fromiter(map(len, array.flat), np.int64).data)
            self.hash.update(b"".join(array.flat))
        else:
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _add_ops(self, root: tf.Operation) -> None:
        """Ops are numbered, as their names depend on what else the graph holds."""
        fillers = [
            user
            for op in walk([root], _data_inputs)
            if op.type.startswith("HashTable")
            for user in op.outputs[0].consumers()
            if user.type.startswith(_TABLE_FILLERS)
        ]
        numbers = {op: number for number, op in enumerate(walk([root, *fillers], _data_inputs))}
        for op in numbers:
            self.add([(numbers[tensor.op], tensor.value_index) for tensor in op.inputs])
            self._add_node(op.graph, op.node_def)

    def _add_function(self, graph: tf.Graph, definition: Any) -> None:
        if definition is None:
            raise _CannotTell
        arguments = {arg.name: n for n, arg in enumerate(definition.signature.input_arg)}
        for node in definition.node_def:
            self.add([node.name, [arguments.get(name, name) for name in node.input]])
            self._add_node(graph, node)
        self.add([definition.ret[arg.name] for arg in definition.signature.output_arg])

    def _add_node(self, graph: tf.Graph, node: Any) -> None:
        if node.op in _UNSEEN:
            raise _CannotTell
        self._types.add(node.op)
        adds_strings = node.op == "Add" and node.attr["T"].type == tf.string.as_datatype_enum
        self._builds_strings |= adds_strings or node.op in _STRING_BUILDERS
        self.add(node.op)
        for name, attr in sorted(node.attr.items()):
            if name.startswith("_") or name in _NUMBERED_ATTRS:
                continue
            if functions := [f.name for f in (attr.func, *attr.list.func) if f.name]:
                for function in functions:
                    self._add_function(graph, function_def(graph, function))
            elif attr.tensor.dtype == tf.string.as_datatype_enum:
                self._add_array(tf.make_ndarray(attr.tensor))
            else:
                self.add([name, attr.SerializeToString(deterministic=True)])


def _data_inputs(op: tf.Operation) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs]


def _table_contents(table: tf.Tensor, argument: tf.Tensor) -> list[np.ndarray]:
    """The sorted keys and values of an eager lookup table, which a function reads as `argument`."""
    finds = [op for op in argument.consumers() if op.type == "LookupTableFindV2"]
    if not finds:
        raise _CannotTell
    types = {"Tkeys": finds[0].get_attr("Tin"), "Tvalues": finds[0].get_attr("Tout")}
    with private.eagerly():
        exported = tf.raw_ops.LookupTableExportV2(table_handle=table, **types)
    keys, values = map(private.view, exported)
    order = np.argsort(keys)
    return [keys[order], values[order]]


def _file_stamps(path: str, is_pattern: bool) -> list[Any]:
    try:
        paths = sorted(tf.io.gfile.glob(path)) if is_pattern else [path]
        return [(each, *_stamp(each)) for each in paths]
    except (OSError, TypeError, ValueError, tf.errors.OpError):  # Most strings name no file.
        return []


def _stamp(path: str) -> tuple[int, int]:
    if "://" in path:
        remote = tf.io.gfile.stat(path)
        return remote.length, remote.mtime_nsec
    local = os.stat(path)
    # The time of a directory changes with files that the pipeline never reads.
    return (0, 0) if os.path.isdir(path) else (local.st_size, local.st_mtime_ns)
