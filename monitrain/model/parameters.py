"""A build function's parameters: what it takes, and the values it gets."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from monitrain.errors import UsageError, unknown_name

FACTS = ("input_shape", "num_classes", "specs")
"""The parameters that the data fills in."""


def parameters(build: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that `build` names, without `*args` and `**kwargs`."""
    return {
        name: parameter
        for name, parameter in inspect.signature(build).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def bind(
    build: Callable[..., Any], params: Mapping[str, Any], facts: Mapping[str, Any]
) -> dict[str, Any]:
    """The value of every parameter: from `params`, else from `facts`, else its default.

    A fact may be a function of no arguments, called only if needed. None means not known.
    """
    named = parameters(build)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(build).parameters.values())
    unknown = [] if takes_any else [name for name in params if name not in named]
    if unknown:
        raise UsageError("\n".join(unknown_name("parameter", name, named) for name in unknown))
    values = {}
    for name, parameter in named.items():
        if name in params:
            continue
        fact = facts.get(name)
        fact = fact() if callable(fact) else fact
        values[name] = parameter.default if fact is None else fact
    missing = [name for name, value in values.items() if value is inspect.Parameter.empty]
    if missing:
        example = ", ".join(f'"{name}": ...' for name in missing)
        from_data = [name for name in missing if name in FACTS]
        raise UsageError(
            f"{getattr(build, '__name__', 'The build function')} needs a value for "
            f"{', '.join(missing)}. "
            + (f"There is no data here that tells {' or '.join(from_data)}. " if from_data else "")
            + f"Pass params={{{example}}}, or add a default."
        )
    values |= params
    return {name: values[name] for name in (*named, *params)}


def call(build: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """Call `build` with what `bind` returned."""
    by_position = [name for name, p in parameters(build).items() if p.kind is p.POSITIONAL_ONLY]
    by_name = {name: value for name, value in values.items() if name not in by_position}
    return build(*(values[name] for name in by_position), **by_name)
