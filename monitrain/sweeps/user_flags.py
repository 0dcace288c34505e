"""The user's own absl flags as settings of a grid."""

import ast
import copy
import linecache
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from absl import flags
from absl.testing import flagsaver

from monitrain.errors import UsageError
from monitrain.sweeps.fingerprint import is_library

TOO_EARLY = (
    "A sweep does not run your script again for each trial. Read the flag in the build function, "
    "in a function given as the data, or in a module that they use."
)


def names() -> set[str]:
    """The flags that the user's code defines."""
    defined = flags.FLAGS.flags_by_module_dict().items()
    return {f.name for m, each in defined if not is_library(m) for f in each} & {*flags.FLAGS}


def parsed(settings: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The settings that are flags, as each flag would parse and validate them."""
    values = {}
    try:
        for name in sorted(settings.keys() & known):
            flag = copy.deepcopy(flags.FLAGS[name])
            flag.present = 0  # Or one that may be repeated would add to its value.
            if settings[name] is not None:
                flag.parse(settings[name])
            values[name] = None if settings[name] is None else flag.value
        if values:
            with flagsaver.flagsaver(**values):  # It runs the validators.
                pass
    except flags.Error as error:
        raise UsageError(f"The grid is not valid: {error}") from None
    return values


def require_unread_by_script(swept: set[str], sent: set[str], data: list[Any]) -> None:
    """Refuse if the script has made, from a swept flag, a global that is `sent` or is `data`."""
    script = vars(sys.modules["__main__"])
    used = sent | {k for k, v in script.items() if any(v is each is not None for each in data)}
    file = script.get("__file__", "")
    for statement in ast.parse("".join(linecache.getlines(file)) if swept else "").body:
        if isinstance(statement, ast.Assign):
            made = {n.id for t in statement.targets for n in ast.walk(t) if isinstance(n, ast.Name)}
            for flag in _flags_in(statement.value) if made & used else ():
                if flag in swept:
                    raise UsageError(
                        f"The grid cannot vary --{flag}: line {statement.lineno} of {file} has "
                        f"read it already, for {min(made & used)}. {TOO_EARLY}"
                    )


def _flags_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("FLAGS"):
        yield node.attr
    for child in () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node):
        yield from _flags_in(child)


def note_reads(swept: Iterable[str], read: set[str]) -> None:
    """From now on, add to `read` each of these flags whose value is looked at."""
    watched, stock = {*swept}, vars(flags.Flag)["value"]

    def value(flag: flags.Flag) -> Any:
        if flag.name in watched and "_validators" not in sys._getframe(1).f_code.co_filename:
            read.add(flag.name)
        return stock.fget(flag)

    if watched:
        flags.Flag.value = property(value, stock.fset)  # type: ignore[assignment,method-assign]
