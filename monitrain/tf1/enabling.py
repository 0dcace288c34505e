"""`enable`: the one switch, which arranges all else to happen as the program imports things."""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from monitrain.errors import UsageError, unknown_name
from monitrain.tf1 import extra, imports, loading, python2, python37, settings

_FEED_CHECKS = ("error", "warn", "off")
_ESTIMATOR = "tensorflow_estimator.python.estimator.estimator"


def enable(
    *,
    libraries: Iterable[str] = (),
    check_feeds: str | None = None,
    fast: bool | None = None,
    mixed_precision: bool | None = None,
) -> None:
    """From now on, `import tensorflow` in your code and its child processes gives TensorFlow 1.

    Call it before importing TensorFlow or Keras. It lasts as long as the process.

    Args:
        libraries: Installed packages that are TensorFlow 1 code too, by their import names.
        check_feeds: "error", the default, refuses a bad run, "warn" logs the problem, and "off"
            does neither.
        fast: False runs every op as written, for stock's results to the last bit.
        mixed_precision: True multiplies in bfloat16 if the processor can.
    """
    configure(libraries, check_feeds, fast=fast, mixed_precision=mixed_precision)
    imports.set_libraries(settings.read().libraries)
    _install()


def configure(libraries: Iterable[str], check_feeds: str | None, **switches: bool | None) -> None:
    """Check and store the arguments of `enable`, for this process and those that it starts."""
    if check_feeds not in (None, *_FEED_CHECKS):
        raise UsageError(unknown_name("check_feeds", check_feeds, _FEED_CHECKS))
    names = [libraries] if isinstance(libraries, str) else list(libraries)
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"Name the library {name!r} as an import statement would.")
    if extra.keras_package() == "tf_keras":
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    before = settings.read()
    given: dict[str, Any] = {name: bool(on) for name, on in switches.items() if on is not None}
    given["libraries"] = sorted({*before.libraries, *names})
    given["check_feeds"] = check_feeds or before.check_feeds
    settings.write(dataclasses.replace(before, **given))


@functools.cache
def _install() -> None:
    if "tensorflow" in sys.modules:
        _later("keras", "require_keras_2")()
    loading.after_import("tensorflow", _later("internals", "restore"))
    loading.after_import("tensorflow", _later("old_ops", "restore"))
    loading.after_import("tensorflow", _later("library_sessions", "take_over_tensorflow"))
    loading.after_import("numpy", _later("old_numpy", "restore_tostring"))
    loading.after_import("numba", _later("old_numpy", "teach_numba"))
    loading.after_import("pandas", _later("old_numpy", "keep_strings_as_objects"))
    loading.after_import(extra.keras_package(), _later("keras", "restore"))
    loading.after_import(extra.keras_package(), _later("library_sessions", "take_over_keras"))
    loading.after_import(_ESTIMATOR, _later("library_sessions", "take_over_estimator"))
    loading.around_import("tensorflow_estimator", _later("estimator", "revived"))
    imports.install()
    python37.restore()
    python2.explain_uncaught_errors()


def _later(module: str, function: str) -> Callable:
    """A function of a module here that imports TensorFlow, and so must not load yet."""
    return lambda: getattr(importlib.import_module(f"monitrain.tf1.{module}"), function)()
