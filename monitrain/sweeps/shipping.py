"""Sends the user's objects to the trials, with the state of the process that they rely on.

Pickles travel through pipes or the executor only. Large arrays go by the spool, a temporary file
that every trial maps and that holds nothing but their bytes.
"""

import contextlib
import dataclasses
import io
import linecache
import marshal
import mmap
import multiprocessing
import os
import pickle
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
from absl import flags

from monitrain.errors import UsageError
from monitrain.sweeps.fingerprint import Fingerprint, flag_value, is_importable, is_library

_ALIGNMENT = 64  # TensorFlow copies a fed array that is aligned to less.
_SPOOLED_FROM = 4096  # Bytes.
_KERAS_NAMES = {"keras", "tf_keras", "layers", "rnn_cell", "optimizers", "initializers"}


@dataclasses.dataclass(frozen=True)
class Pickled:
    """A pickle, and where in the spool its arrays are."""

    pickled: bytes
    spans: list[tuple[int, int]]

    def open(self, spool: int) -> Any:
        """Arrays are mapped copy-on-write: trials share them, and none sees another's changes."""
        whole = memoryview(mmap.mmap(spool, 0, access=mmap.ACCESS_COPY) if self.spans else b"")
        return pickle.loads(self.pickled, buffers=[whole[start:end] for start, end in self.spans])


def pack(value: Any, spool: IO[bytes], what: str) -> Pickled:
    spans: list[tuple[int, int]] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _SPOOLED_FROM:
            return True
        start = spool.seek(-spool.tell() % _ALIGNMENT, os.SEEK_CUR)
        spans.append((start, start + spool.write(raw)))
        return False

    pickled = io.BytesIO()
    try:
        _Pickler(pickled, protocol=5, buffer_callback=keep_inside).dump(value)
    except OSError:
        raise
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to the trials' processes: {error}. Make such an object inside "
            "the function that uses it. For a generator or a tf.data.Dataset, pass a function "
            "that returns one."
        ) from error
    spool.flush()
    return Pickled(pickled.getvalue(), spans)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file's name, which AutoGraph needs.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) in (np.ndarray, np.memmap):
            if (root := _mapping_of(value)) is not None:
                mode = "r" if root.mode == "r" else "c"
                file = (os.fspath(root.filename or ""), np.uint8, mode, root.offset, root.nbytes)
                start = value.ctypes.data - root.ctypes.data
                return _mapped, (file, type(value), value.shape, value.dtype, start, value.strides)
            return np.asarray(value, order=None if value.flags.forc else "C").__reduce_ex__(5)
        if not isinstance(value, ModuleType) and isinstance(value, flags.FlagValues):
            if value.__dict__ is flags.FLAGS.__dict__ or type(value) is not flags.FlagValues:
                return _global_flags, ()
            return _with_flags, (None, {name: value[name].value for name in value})
        if hasattr(type(value), "get_concrete_function") and hasattr(value, "python_function"):
            # A `tf.function`, without the graphs that it has traced here.
            options = (value.input_signature, value.function_spec.jit_compile)
            return _tf_function, (value.python_function, *options)
        return super().reducer_override(value)


def _mapping_of(array: Any) -> np.memmap | None:
    """The memory map that `array` is a view of, if its file holds the same values."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    shared = isinstance(array, np.memmap) and array.mode != "c" and array.filename
    return array if shared and os.path.isfile(array.filename) else None


def _mapped(file: tuple, kind: type, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(*file), start, strides).view(kind)


def _tf_function(function: Any, signature: Any, jit_compile: bool | None) -> Any:
    import tensorflow as tf

    return tf.function(function, input_signature=signature, jit_compile=jit_compile)


def _global_flags() -> flags.FlagValues:
    return flags.FLAGS


def _with_flags(registry: flags.FlagValues | None, values: Mapping[str, Any]) -> flags.FlagValues:
    """Set flags, defined or not. One that a module defines later keeps the value set here."""
    registry = flags.FlagValues() if registry is None else registry
    for name, value in values.items():
        if name not in registry:
            parser: Any = flags.ArgumentParser()
            flags.DEFINE(parser, name, None, "", registry, allow_override=True)
        setattr(registry, name, value)
    registry.mark_as_parsed()
    return registry


@contextlib.contextmanager
def by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Send whole those of `modules` that another process could not import, as they have no name."""
    registered = cloudpickle.list_registry_pickle_by_value()
    unnamed = [m for m in modules if m.__name__ not in registered and not is_importable(m)]
    for module in unnamed:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in unnamed:
            cloudpickle.unregister_pickle_by_value(module)


def v1_modes() -> list[str]:
    """The `tf.compat.v1` calls that would put TensorFlow in the modes it has in this process."""
    if (tf := sys.modules.get("tensorflow")) is None:
        return []
    enabled = {
        "disable_resource_variables": tf.compat.v1.resource_variables_enabled(),
        "disable_control_flow_v2": tf.compat.v1.control_flow_v2_enabled(),
        "disable_v2_tensorshape": isinstance(tf.TensorShape([1])[0], int),
    }
    return [switch for switch, on in enabled.items() if not on]


def flag_values() -> dict[str, Any]:
    """The user's absl flags, and those of libraries that were set."""
    return {
        flag.name: flag_value(flags.FLAGS, flag.name)
        for module, defined in list(flags.FLAGS.flags_by_module_dict().items())
        for flag in defined
        if flag.name in flags.FLAGS and not (is_library(module) and flag.using_default_value)
    }


class ProcessState:
    """What the user's script has set up, as the script itself is not run again."""

    def __init__(self, reached: Sequence[Fingerprint], spool: IO[bytes]) -> None:
        self.paths = [os.path.abspath(path) for path in sys.path]
        self.environment = {k: v for k, v in os.environ.items() if k == "TF_USE_LEGACY_KERAS"}
        for each in reached:
            self.environment |= each.environment
        imports = [vars(module) for each in reached for module in each.modules.values()]
        self.uses_keras = any(
            _KERAS_NAMES & {*names} for names in [*imports, *(each.names for each in reached)]
        )
        self._argv, self._v1_modes = sys.argv, v1_modes()
        # A notebook's cells are in no file, and AutoGraph and tracebacks need their text.
        self._cells = {k: v for k, v in linecache.cache.items() if v[1:2] == (None,)}
        self._flags: list[Pickled] = []
        self._variables: list[tuple[Pickled, Pickled]] = []
        # What cannot be sent stays as importing its module makes it.
        for name, value in flag_values().items():
            with contextlib.suppress(UsageError):
                self._flags.append(pack({name: value}, spool, name))
        for owner, name in {variable for each in reached for variable in each.variables}:
            home = owner.__module__ if isinstance(owner, type) else owner.__name__
            if home in sys.modules and is_importable(sys.modules[home]):
                with contextlib.suppress(UsageError):
                    value = pack(vars(owner)[name], spool, name)
                    self._variables.append((pack((owner, name), spool, name), value))

    def restore_variables(self, spool: int) -> None:
        """Import the user's modules, after `restore_settings`, and set what the script had set."""
        for place, packed in self._variables:
            (owner, name), value = place.open(spool), packed.open(spool)
            fresh = vars(owner).get(name, packed)
            # An equal value stays, as other code may hold the very object.
            if fresh is not value and Fingerprint(fresh).digest != Fingerprint(value).digest:
                setattr(owner, name, value)

    def keep_only_assigned_variables(self, spool: int) -> None:
        """Leave to each trial what a module computes as it is imported, perhaps from a flag.

        Two imports with the script's flags show which values are the script's own work: those
        that are the same both times, and not what the script has.
        """
        if self._variables:
            first, second = self._fresh_import(spool), self._fresh_import(spool)
            rows = zip(self._variables, first, second, strict=True)
            self._variables = [each for each, a, b in rows if a is not None and a == b]

    def restore_settings(self, spool: int, swept: Mapping[str, Any]) -> None:
        """Set this process up as the script's is, but with the `swept` values of flags."""
        sys.argv = self._argv
        linecache.cache.update(self._cells)
        for switch in self._v1_modes:
            getattr(sys.modules["tensorflow"].compat.v1, switch)()
        values = {k: v for packed in self._flags for k, v in packed.open(spool).items()}
        _with_flags(flags.FLAGS, values | dict(swept))

    def _fresh_import(self, spool: int) -> list[str | None]:
        """Each variable's digest in a new process, or None where the script has that value."""

        def report() -> None:
            np.random.seed(random.getrandbits(32))  # Python's own generator is new after a fork.
            self.restore_settings(spool, {})
            places = [place.open(spool) for place, _ in self._variables]
            sent = [Fingerprint(value.open(spool)).digest for _, value in self._variables]
            fresh = [Fingerprint(vars(owner).get(name, ...)).digest for owner, name in places]
            writer.send([a if a != b else None for a, b in zip(fresh, sent, strict=True)])

        reader, writer = multiprocessing.Pipe(duplex=False)
        with writer:
            (process := multiprocessing.get_context("fork").Process(target=report)).start()
        try:
            return reader.recv()
        except EOFError:
            raise SystemExit("Your modules fail to import with the script's own flags.") from None
        finally:
            process.join()
