"""Has absl split a command line into each flag's texts, without setting any flag."""

from collections.abc import Iterator, Mapping, Sequence

from absl import flags

from monitrain.errors import UsageError
from monitrain.flags.files import resolve

FlagTexts = dict[str, list[str]]
"""What was typed for each flag, in order."""


def split(
    arguments: Sequence[str], known: Mapping[str, flags.Flag], *, known_only: bool = False
) -> tuple[FlagTexts, list[str]]:
    """The texts of the `known` flags, and the other arguments. Flag files must be expanded.

    Raises:
        flags.UnrecognizedFlagError: For a flag that is not known, unless `known_only`.
    """
    recorders = flags.FlagValues()
    recorders.set_gnu_getopt()
    for name, flag in known.items():
        if name == flag.name:  # Not its short name.
            recorders[name] = flags.MultiFlag(
                flags.ArgumentParser(),
                flags.ArgumentSerializer(),
                name,
                None,
                "",
                short_name=flag.short_name,
                boolean=flag.boolean,
                allow_override=True,
            )
    spelt = _as_absl_spells(resolve(arguments, known, quiet=known_only), known)
    try:
        others = recorders(["", *spelt], known_only)
    except ValueError as error:
        raise UsageError(str(error)) from None
    texts = {recorders[name].name: recorders[name].value for name in recorders}
    return {name: given for name, given in texts.items() if given}, others[1:]


def _as_absl_spells(arguments: list[str], known: Mapping[str, flags.Flag]) -> Iterator[str]:
    """Allow `--Batch-Size`, `--no-shuffle` and `--shuffle false`, and notice a forgotten value."""
    spellings = {name: name for name in known} | {f"no_{name}": f"no{name}" for name in known}
    spellings = {f"no{name}": f"no{name}" for name in known} | spellings
    rest = arguments[::-1]
    while rest:
        argument = rest.pop()
        typed, equals, text = argument.lstrip("-").partition("=")
        name = spellings.get(typed) or spellings.get(typed.replace("-", "_").lower())
        if not name or not argument.startswith("-"):
            yield argument
            continue
        flag, following = known.get(name), rest[-1] if rest else "--"
        if flag is not None and not equals:
            if following.lower() in ("true", "false") if flag.boolean else following[:2] != "--":
                equals, text = "=", rest.pop()
            elif not flag.boolean:
                equals, text = "=", _value_when_bare(flag)
        yield f"--{name}{equals}{text}"


def _value_when_bare(flag: flags.Flag) -> str:
    if (text := getattr(flag, "when_bare", None)) is None:
        raise UsageError(f"--{flag.name} needs a value, as in --{flag.name}=VALUE.")
    return text
