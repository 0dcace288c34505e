"""How the modules that old code imports differ from today's. Tables only; `modules` reads them."""

_HERE = "monitrain.tf1"


def _from(module: str, members: str) -> dict[str, str]:
    """Members of `module`, each written `name`, or `old=new` if it has another name there."""
    pairs = (member.partition("=") for member in members.split())
    return {old: f"{module}:{new or old}" for old, _, new in pairs}


RENAMED = {
    "keras": "tensorflow.keras",
    "tensorflow.compat.v1": "tensorflow",
    "tensorflow.python.estimator": "tensorflow_estimator.python.estimator",
    "tensorflow.python.keras": "tensorflow.keras",
    "tensorflow_core": "tensorflow",
}
"""Modules that are served, with all below them, under another name."""

SOURCES = {
    "tensorflow": "tensorflow.compat.v1",
    "tensorflow.estimator": "tensorflow_estimator.python.estimator.api._v1.estimator",
}
"""Modules whose members come from a module of another name."""

BUILT_APART = ("tensorflow.contrib", "tensorflow.keras")

KERAS_SOURCES: dict[str, tuple[str, ...]] = {}
"""For a module of old Keras, where in Keras 2 its members are."""

BUILTIN_ALIASES = ("bool", "complex", "float", "int", "object", "str")

CHANGED = {
    "tensorflow": _from(f"{_HERE}.internals", "__version__=VERSION VERSION"),
    "numpy": _from("builtins", "complex float int object str unicode=str"),
}
"""Members that are added or replaced, each as `module:name`, which loads on first use."""

GONE: dict[str, str] = {}
"""Names of 1.15 that cannot be served, and what to do."""
