"""The model, data, parameters and `Config` that a command line describes."""

import dataclasses
import secrets
import shlex
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from absl import flags

from monitrain import builtin
from monitrain.cli import loading, startup, terminal
from monitrain.cli.best import BestOptions, define_best_flags
from monitrain.cli.invocation import Invocation, users_flags
from monitrain.cli.model_and_data import ModelAndData, find_model_and_data
from monitrain.cli.saved_flags import NOT_SAVED, SavedFlags
from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.flags.config import FIELDS, define
from monitrain.flags.functions import Parameter, parameters_of
from monitrain.flags.parsing import FlagTexts
from monitrain.report.text import plain

if TYPE_CHECKING:
    from monitrain.trainer import Trainer


_LENGTH = {"last_step", "epochs"}
_FROM_DATA = ("input_shape", "num_classes")
_FOR_INFERENCE = ("run_dir", "batch_size", "deterministic", "mixed_precision")


@dataclasses.dataclass
class Experiment:
    """What `read_experiment` returns.

    Attributes:
        build: What `Trainer` takes.
        params: The values for `build` that flags gave, now or when the run was trained.
        parameters: All that `build` and the data function take.
        shared: Those of them that stand for the `Config` field of the same name.
        hooks: The script's own.
        best: `--keep_best` and `--patience`.
        saved_flags: What to write in the run directory for later commands.
        earlier_flags: What was there.
        left_to_checkpoint: The parameters for which a checkpoint's own value counts.
    """

    build: Any
    load_data: Callable[..., Any]
    config: Config
    params: dict[str, Any]
    parameters: dict[str, Parameter]
    shared: list[str]
    hooks: tuple[Any, ...]
    best: BestOptions
    saved_flags: SavedFlags
    earlier_flags: SavedFlags
    left_to_checkpoint: set[str]

    def data(self) -> tuple[Any, Any]:
        """The training data, and the test data or None."""
        if self.saved_flags.data is None or loading.names_code(self.saved_flags.data):
            startup.load_tensorflow()
        loaded = self.load_data(**self.arguments(self.load_data))
        train, test = loaded if isinstance(loaded, tuple) and len(loaded) == 2 else (loaded, None)
        if hasattr(train, "__array__") and not hasattr(train, "keys"):
            raise UsageError(
                "The data function must return train or (train, test), each with its arrays by "
                'name, as in {"x": images, "y": labels}.'
            )
        return train, test

    def arguments(self, function: Any) -> dict[str, Any]:
        """The values for `function`. A parameter named like a `Config` field gets the field's."""
        fields = {name: getattr(self.config, name) for name in self.shared}
        fields = {k: v for k, v in fields.items() if v is not None or self.parameters[k].required}
        wanted = parameters_of(function)
        return {name: value for name, value in (self.params | fields).items() if name in wanted}

    def trainer(self, hooks: Iterable[Any] = ()) -> "Trainer":
        startup.load_tensorflow()
        from monitrain.trainer import Trainer

        params = self.arguments(self.build)
        return Trainer(self.build, self.config, params=params, hooks=[*self.hooks, *hooks])


def read_experiment(
    invocation: Invocation, *, trained: bool = False, needs_data: bool = True
) -> Experiment:
    """Add the flags for model, data, parameters and `Config` to the command's own, and parse all.

    Flags that are left out take the values that the run in `--run_dir` was trained with.

    Args:
        invocation: With the command's own flags defined.
        trained: Whether the command needs a run that exists.
        needs_data: Whether it will call `Experiment.data`.
    """
    found = find_model_and_data(invocation, trained=trained, needs_data=needs_data)
    defined = _ExperimentFlags(invocation, found)
    invocation.parse(sections=defined.sections(trained))
    texts = defined.apply_saved() | invocation.given
    flags.FLAGS.validate_all_flags()
    invocation.flags.validate_all_flags()
    # A function that takes `seed` needs it before the Trainer would draw one.
    if "seed" in defined.shared and invocation.flags.seed is None:
        texts["seed"] = [str(secrets.randbits(31))]
        invocation.assign({"seed": texts["seed"]})
    return Experiment(
        found.build,
        found.load_data,
        defined.config(texts),
        defined.params(texts, complete=not trained),
        defined.parameters,
        defined.shared,
        invocation.script.hooks if invocation.script else (),
        BestOptions(**{name: invocation.flags[name].value for name in defined.best_flags}),
        defined.to_save(texts),
        found.earlier,
        defined.left_to_checkpoint() if trained else set(),
    )


class _ExperimentFlags:
    """Defines an experiment's flags, decides who gets a name that two want, and reads them."""

    def __init__(self, invocation: Invocation, found: ModelAndData) -> None:
        self._invocation, self._found = invocation, found
        self._command_flags = list(invocation.flags)
        self._users = {k: flag for k, flag in users_flags().items() if k not in self._command_flags}
        for name, flag in self._users.items():
            invocation.flags[name] = flag
        self.parameters = parameters_of(found.load_data) | parameters_of(found.build)
        self.shared = [name for name, p in self.parameters.items() if _is_field(name, p)]
        defaults = {
            name: p.default
            for name, p in self.parameters.items()
            if name in self.shared and not p.required and p.default is not None
        }
        defaults |= invocation.script.defaults if invocation.script else {}
        self._config_flags = define(invocation.flags, **defaults)
        self._flag_of = {
            name: f"model_{name}" if name in (*self._command_flags, *FIELDS) else name
            for name, p in self.parameters.items()
            if name not in self.shared and p.parser
        }
        for name, flag_name in self._flag_of.items():
            if flag_name not in self._users:
                invocation.flags[flag_name] = self.parameters[name].flag(flag_name)
        self.best_flags = define_best_flags(invocation.flags)
        self._options = [*FIELDS, *self.best_flags]
        self._users_only = [k for k in self._users if k not in FIELDS and k not in self._flag_of]

    def sections(self, trained: bool) -> dict[str, Iterable[str]]:
        return {
            "Flags": self._command_flags,
            "Parameters": self._flag_of.values(),
            "Options": _FOR_INFERENCE if trained else self._options,
            "Your flags": self._users_only,
        }

    def apply_saved(self) -> FlagTexts:
        """Set, announce and return the run's flags that the command line leaves out."""
        invocation, earlier = self._invocation, self._found.earlier
        overruled = {
            *invocation.given,
            *NOT_SAVED,
            *(_LENGTH if _LENGTH & invocation.given.keys() else ()),
        }
        texts = {k: earlier.options[k] for k in self._options if k in earlier.options}
        texts |= {f: earlier.params[k] for k, f in self._flag_of.items() if k in earlier.params}
        for name in self._users_only:
            if earlier.own.get(name) and _is_safe_to_save(self._users[name]):
                texts[name] = earlier.own[name]
            elif name in earlier.own and name not in overruled:
                raise UsageError(
                    f"This run was trained with --{name}, whose text is not stored, as it may be a "
                    "secret. Give it again, so that the model and its data are the same."
                )
        texts = {name: values for name, values in texts.items() if name not in overruled}
        specs = self._found.specs.items()
        shown = [f"--{k}={spec}" for k, spec in specs if k not in overruled and getattr(earlier, k)]
        shown += ["--tf1"] * (self._found.tf1 and "tf1" not in overruled)
        shown += [f"--{name}={text}" for name, values in texts.items() for text in values]
        if shown:
            terminal.say(f"From the run: {plain(shlex.join(shown))}", sys.stderr)
        invocation.assign(texts)
        return texts

    def config(self, texts: FlagTexts) -> Config:
        if _LENGTH & texts.keys():  # A default length must not cut short the one asked for.
            return self._config_flags.config(**dict.fromkeys(_LENGTH - texts.keys()))
        config = self._config_flags.config()
        if self._found.specs.get("data") == "digits" and config.epochs is config.last_step is None:
            return dataclasses.replace(config, epochs=builtin.DIGITS_EPOCHS)
        return config

    def params(self, texts: FlagTexts, *, complete: bool) -> dict[str, Any]:
        params = {}
        for name, flag in self._flag_of.items():
            value = self._invocation.flags[flag].value
            if flag in texts or value is not None:  # Only the user's own flags have defaults.
                params[name] = value
            elif complete and self.parameters[name].required and name not in _FROM_DATA:
                raise UsageError(f"--{flag} is needed: the parameter {name} has no default.")
        return params

    def left_to_checkpoint(self) -> set[str]:
        """The recalled parameters that a checkpoint records exactly. It may predate a change."""
        return {
            name
            for name, flag in self._flag_of.items()
            if name in self._found.earlier.params
            and flag not in self._invocation.given
            and _is_plain(self._invocation.flags[flag].value)
        }

    def to_save(self, texts: FlagTexts) -> SavedFlags:
        specs = {name: loading.portable(spec) for name, spec in self._found.specs.items()}
        given = {name: self._users[name] for name in self._users_only if name in texts}
        own: FlagTexts = {name: [] for name, flag in given.items() if flag.value != flag.default}
        own |= {name: texts[name] for name, flag in given.items() if _is_safe_to_save(flag)}
        options = {k: texts[k] for k in self._options if k in texts and k not in NOT_SAVED}
        return SavedFlags(
            specs.get("model"),
            specs.get("data"),
            options=options | ({"tf1": ["true"]} if self._found.tf1 else {}),
            params={name: texts[flag] for name, flag in self._flag_of.items() if flag in texts},
            own=own,
        )


def _is_field(name: str, parameter: Parameter) -> bool:
    """Whether it means the `Config` field of its name, as `freeze: bool` does not."""
    if name not in {field.name for field in dataclasses.fields(Config)}:
        return False
    if parameter.parser is None or parameter.parser.label == "VALUE":
        return True
    return parameter.parser.boolean == (FIELDS[name].metadata["kind"] is bool)


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_safe_to_save(flag: flags.Flag) -> bool:
    """Whether the flag takes only numbers, truth values or fixed choices."""
    kinds = (flags.BooleanParser, flags.IntegerParser, flags.FloatParser, flags.EnumParser)
    return isinstance(flag.parser, (*kinds, flags.EnumClassParser))
