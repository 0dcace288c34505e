"""The errors monitrain raises on purpose, and helpers that word them. No TensorFlow here."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class MonitrainError(Exception):
    """A problem whose message names the cause and the fix, so it needs no traceback."""


class UsageError(MonitrainError, ValueError):
    """An option, a parameter, the model or the data is not what monitrain can work with."""


class FeedError(MonitrainError):
    """A step was refused because of its feeds or fetches."""


class CheckpointError(MonitrainError, RuntimeError):
    """A run directory cannot be saved to or restored from."""


class DivergedError(MonitrainError, ArithmeticError):
    """The loss or the weights became NaN or infinite."""


class RecoveryError(MonitrainError, RuntimeError):
    """A failed session could not be brought back."""


class MissingExtraError(MonitrainError, ImportError):
    """A feature needs an optional dependency that is not installed."""


def unknown_name(kind: str, name: object, choices: Iterable[object]) -> str:
    """Say that `name` is no known `kind`, with the likeliest typo and the valid choices."""
    valid = sorted(map(str, choices))
    close = difflib.get_close_matches(str(name), valid, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{guess} Valid choices: {', '.join(valid) or 'none'}."


def import_extra(module: str, *, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs {error.name}, which is not installed. "
            f'In the monitrain checkout, run: pip install ".[{extra}]"'
        ) from None
