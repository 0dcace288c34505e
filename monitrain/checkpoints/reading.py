"""Reading tensors from a checkpoint of any origin, with no model."""

import collections
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from monitrain import files
from monitrain.errors import CheckpointError

BUNDLE_FILE = re.compile(r"(.+)\.(index|data-\d{5}-of-\d{5})")
V1_SHARDS = re.compile(r"-\?{5}-of-\d{5}$")  # Ends the prefix of a sharded checkpoint in format V1.
# The reader loses most status codes: a bad checksum is a bare OpError, a short file an IndexError.
_DAMAGE = (tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.OpError, IndexError)
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


class DamagedError(CheckpointError):
    """A checkpoint's files are missing, cut short or altered."""

    def __init__(self, prefix: str, cause: str) -> None:
        super().__init__(prefix, cause)
        self.prefix, self.cause = prefix, cause

    def __str__(self) -> str:
        return f"The checkpoint {self.prefix} is damaged: {self.cause}."


@contextlib.contextmanager
def opened(prefix: str) -> Iterator[tuple[Any, str]]:
    """Yield a reader and a prefix that TensorFlow can restore from; name any damage met."""
    with files.explained(f"read the checkpoint {prefix}"), _unglobbed(prefix) as plain:
        try:
            yield tf.compat.v1.train.NewCheckpointReader(plain), plain
        except tf.errors.NotFoundError as error:
            raise DamagedError(prefix, "one of its files is missing") from error
        except _DAMAGE as error:
            if type(error) not in _DAMAGE:
                raise
            # The reader reports a file that it may not open just as it does a corrupt one.
            for path in _files_of(prefix):
                with (
                    contextlib.suppress(tf.errors.NotFoundError),
                    tf.io.gfile.GFile(path, "rb") as file,
                ):
                    file.read(1)
            raise DamagedError(prefix, files.reason(error)) from error


def _files_of(prefix: str) -> list[str]:
    directory, name = os.path.split(prefix)
    names = (file for file in files.names_in(directory) if f"{file}.".startswith(f"{name}."))
    return [files.join(directory, file) for file in names]


@contextlib.contextmanager
def _unglobbed(prefix: str) -> Iterator[str]:
    """TensorFlow reads a prefix as a pattern, so give an awkward one a plain name."""
    if not re.search(r"[*?\[\\]", V1_SHARDS.sub("", prefix).replace(os.sep, "/")):
        yield prefix
        return
    alias = tf.io.gfile.copy if files.is_url(prefix) else os.symlink
    with tempfile.TemporaryDirectory() as scratch:
        plain = os.path.join(scratch, "checkpoint")
        for path in _files_of(prefix):
            alias(path, plain + path.removeprefix(prefix))
        yield plain


def variable_keys(reader: Any) -> dict[str, str]:
    """Map each array's name to its key. Opaque state, such as an iterator's, is left out."""
    return {
        key.removesuffix(_OBJECT_SUFFIX): key
        for key, dtype in sorted(reader.get_variable_to_dtype_map().items())
        if key != _OBJECT_GRAPH and dtype != tf.variant
    }


def graph_names(reader: Any) -> dict[str, str]:
    """For an object-based checkpoint, map the variables' own names, where unique, to their keys."""
    if not reader.has_tensor(_OBJECT_GRAPH):
        return {}
    keys = collections.defaultdict(list)
    for node in TrackableObjectGraph.FromString(reader.get_tensor(_OBJECT_GRAPH)).nodes:
        for attribute in node.attributes:
            keys[attribute.full_name].append(attribute.checkpoint_key)
    return {name: found[0] for name, found in keys.items() if name and len(found) == 1}


def read_variables(prefix: files.Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each variable's name and value, in order of name, holding one at a time."""
    with opened(files.absolute(prefix)) as (reader, _):
        for name, key in variable_keys(reader).items():
            value = reader.get_tensor(key)
            yield name, np.asarray(value, dtype=object if isinstance(value, bytes) else None)
