"""`tf.contrib.training.HParams`: named, typed settings that a string or JSON can override."""

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

_ASSIGNMENT = re.compile(
    r"\s*(?P<name>[a-zA-Z][\w.]*)(?:\[\s*(?P<index>\d+)\s*\])?\s*=\s*"
    r"(?:\[(?P<items>[^\]]*)\]|(?P<value>[^,\[]*))(?:,\s*|$)"
)
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


class HParams:
    """Each keyword becomes an attribute, and keeps the type of its first value."""

    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **kwargs: Any) -> None:
        if hparam_def is not None:
            raise ValueError("HParams cannot read an HParamDef. Pass keywords, or use parse_json.")
        # Programs read this: for each name, the type of its items and whether it is a list.
        self._hparam_types: dict[str, tuple[type, bool]] = {}
        self._model_structure = model_structure
        for name, value in kwargs.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(
                f"The hyperparameter name {name!r} is taken. To change it, set_hparam."
            )
        many = isinstance(value, list | tuple)
        if many and not value:
            raise ValueError(f"The hyperparameter {name!r} needs an item, to give it a type.")
        self._hparam_types[name] = (type(value[0] if many else value), many)
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        kind, many = self._hparam_types[name]
        if isinstance(value, list) != many:
            wanted = "a list" if many else "one value"
            raise ValueError(
                f"The hyperparameter {name!r} takes {wanted}, and was given {value!r}."
            )
        items = [_cast(name, kind, item) for item in (value if many else [value])]
        setattr(self, name, items if many else items[0])

    def del_hparam(self, name: str) -> None:
        if hasattr(self, name):
            delattr(self, name)
            del self._hparam_types[name]

    def parse(self, values: str) -> "HParams":
        """Override from text such as `rate=0.1,sizes=[8,4]`."""
        kinds = {name: kind for name, (kind, _) in self._hparam_types.items()}
        return self.override_from_dict(parse_values(values, kinds))

    def parse_json(self, values_json: str) -> "HParams":
        return self.override_from_dict(json.loads(values_json))

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> "HParams":
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def set_from_map(self, values_map: Mapping[str, Any]) -> "HParams":
        return self.override_from_dict(values_map)

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hparam_types}

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self else default

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def get_model_structure(self) -> Any:
        return self._model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._hparam_types

    def __str__(self) -> str:
        return str(sorted(self.values().items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"


def parse_values(
    values: str, type_map: Mapping[str, type], ignore_unknown: bool = False
) -> dict[str, Any]:
    """Read `a=1,b=[2,3],c[0]=4` as `{"a": 1, "b": [2, 3], "c": {0: 4}}`."""
    found: dict[Any, Any] = {}
    position = 0
    while position < len(values):
        if not (match := _ASSIGNMENT.match(values, position)):
            raise ValueError(f"Expected name=value or name=[a,b] at {values[position:]!r}.")
        position = match.end()
        name, index, items, text = match.group("name", "index", "items", "value")
        if name not in type_map:
            if ignore_unknown:
                continue
            raise ValueError(f"Unknown hyperparameter {name!r}. There are: {', '.join(type_map)}.")
        if items is None:
            value = _read(name, type_map[name], text)
        elif index is None:
            value = [_read(name, type_map[name], item) for item in re.findall("[^ ,]+", items)]
        else:
            raise ValueError(f"The item {name}[{index}] cannot be a list.")
        place, key = (found, name) if index is None else (found.setdefault(name, {}), int(index))
        if not isinstance(place, dict) or key in place:
            raise ValueError(f"The hyperparameter {name!r} is set twice in {values!r}.")
        place[key] = value
    return found


def _read(name: str, kind: type, text: str) -> Any:
    try:
        if kind is bool:
            return _BOOLEANS[text] if text in _BOOLEANS else bool(int(text))
        return kind(text)
    except ValueError:
        raise _wrong_type(name, kind, text) from None


def _cast(name: str, kind: type, value: Any) -> Any:
    """Convert only where nothing is lost, as from an integer to a float."""
    if kind is type(None):
        return value
    families: tuple[Any, ...] = (str | bytes, numbers.Integral, numbers.Number)
    lossy = any(issubclass(kind, family) and not isinstance(value, family) for family in families)
    if lossy or (kind is bool) != isinstance(value, bool):
        raise _wrong_type(name, kind, value)
    return value if isinstance(value, kind) else kind(value)


def _wrong_type(name: str, kind: type, value: Any) -> ValueError:
    return ValueError(f"The hyperparameter {name!r} is a {kind.__name__}, and {value!r} is not.")
