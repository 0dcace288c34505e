"""The model, data, parameters and `Config` that a command line describes."""

import dataclasses
import logging
import secrets
import shlex
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from absl import flags

from monitrain import builtin
from monitrain.cli import loading, startup, terminal, watching
from monitrain.cli.call import Call, Texts, users_flags
from monitrain.cli.memory import FLEETING, Memory
from monitrain.cli.sources import Sources, find_sources
from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.flags.config import FIELDS, define
from monitrain.flags.functions import Parameter, parameters_of

if TYPE_CHECKING:
    from monitrain.trainer import Trainer

logger = logging.getLogger("monitrain")

_LENGTH = {"last_step", "epochs"}
_FROM_DATA = ("input_shape", "num_classes")
_FOR_INFERENCE = ("run_dir", "batch_size", "deterministic")


@dataclasses.dataclass
class Job:
    """What `open_job` returns.

    Attributes:
        build: What `Trainer` takes.
        params: The values for `build` that flags gave, now or when the run was trained.
        parameters: All that `build` and the data function take.
        shared: Those of them that stand for the `Config` field of the same name.
        hooks: The script's own.
        watch: `--keep_best` and `--patience`.
        memory: What to write in the run directory for later commands.
        earlier: What was there.
    """

    build: Any
    load_data: Callable[..., Any]
    config: Config
    params: dict[str, Any]
    parameters: dict[str, Parameter]
    shared: list[str]
    hooks: tuple[Any, ...]
    watch: watching.Watch
    memory: Memory
    earlier: Memory

    def data(self) -> tuple[Any, Any]:
        """The training data, and the test data or None."""
        if self.memory.data is None or loading.names_code(self.memory.data):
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


def open_job(call: Call, *, trained: bool = False, needs_data: bool = True) -> Job:
    """Add the flags for model, data, parameters and `Config` to the command's own, and parse all.

    Flags that are left out take the values that the run in `--run_dir` was trained with.

    Args:
        call: With the command's own flags defined.
        trained: Whether the command needs a run that exists.
        needs_data: Whether it will call `Job.data`.
    """
    sources = find_sources(call, trained=trained, needs_data=needs_data)
    defined = _JobFlags(call, sources)
    call.parse(sections=defined.sections(trained))
    texts = defined.recall() | call.given
    flags.FLAGS.validate_all_flags()
    call.flags.validate_all_flags()
    if "seed" in defined.shared and call.flags.seed is None:  # Needed before the Trainer draws one.
        texts["seed"] = [str(secrets.randbits(31))]
        call.assign({"seed": texts["seed"]})
    return Job(
        sources.build,
        sources.load_data,
        defined.config(texts),
        defined.params(texts, complete=not trained),
        defined.parameters,
        defined.shared,
        call.script.hooks if call.script else (),
        watching.Watch(**{name: call.flags[name].value for name in defined.watching}),
        defined.memory(texts),
        sources.earlier,
    )


class _JobFlags:
    """Defines a job's flags, settles which of them gets a contested name, and reads them."""

    def __init__(self, call: Call, sources: Sources) -> None:
        self._call, self._sources = call, sources
        self._commands = list(call.flags)
        self._own = {k: flag for k, flag in users_flags().items() if k not in self._commands}
        for name, flag in self._own.items():
            call.flags[name] = flag
        self.parameters = parameters_of(sources.load_data) | parameters_of(sources.build)
        self.shared = [name for name, p in self.parameters.items() if _is_field(name, p)]
        defaults = {
            name: p.default
            for name, p in self.parameters.items()
            if name in self.shared and not p.required and p.default is not None
        }
        defaults |= call.script.defaults if call.script else {}
        self._config_flags = define(call.flags, **defaults)
        self._flag_of = {
            name: f"model_{name}" if name in (*self._commands, *FIELDS) else name
            for name, p in self.parameters.items()
            if name not in self.shared and p.parser
        }
        for name, flag_name in self._flag_of.items():
            if flag_name not in self._own:
                call.flags[flag_name] = self.parameters[name].flag(flag_name)
        self.watching = watching.define(call.flags)
        self._options = [*FIELDS, *self.watching]
        self._only_own = [k for k in self._own if k not in FIELDS and k not in self._flag_of]

    def sections(self, trained: bool) -> dict[str, Iterable[str]]:
        return {
            "Flags": self._commands,
            "Parameters": self._flag_of.values(),
            "Options": _FOR_INFERENCE if trained else self._options,
            "Your flags": self._only_own,
        }

    def recall(self) -> Texts:
        """Set, announce and return the run's flags that the command line leaves out."""
        call, earlier = self._call, self._sources.earlier
        overruled = {*call.given, *FLEETING, *(_LENGTH if _LENGTH & call.given.keys() else ())}
        texts = {k: earlier.options[k] for k in self._options if k in earlier.options}
        texts |= {f: earlier.params[k] for k, f in self._flag_of.items() if k in earlier.params}
        for name in self._only_own:
            if earlier.own.get(name) and _harmless(self._own[name]):
                texts[name] = earlier.own[name]
            elif name in earlier.own and name not in overruled:
                logger.warning("This run was trained with --%s, which now has its default.", name)
        texts = {name: values for name, values in texts.items() if name not in overruled}
        specs = self._sources.specs.items()
        shown = [f"--{k}={spec}" for k, spec in specs if k not in overruled and getattr(earlier, k)]
        shown += [f"--{name}={text}" for name, values in texts.items() for text in values]
        if shown:
            terminal.say(f"From the run: {terminal.plain(shlex.join(shown))}", sys.stderr)
        call.assign(texts)
        return texts

    def config(self, texts: Texts) -> Config:
        if _LENGTH & texts.keys():  # A default length must not cut short the one asked for.
            return self._config_flags.config(**dict.fromkeys(_LENGTH - texts.keys()))
        config = self._config_flags.config()
        if (
            self._sources.specs.get("data") == "digits"
            and config.epochs is config.last_step is None
        ):
            return dataclasses.replace(config, epochs=builtin.DIGITS_EPOCHS)
        return config

    def params(self, texts: Texts, *, complete: bool) -> dict[str, Any]:
        params = {}
        for name, flag in self._flag_of.items():
            value = self._call.flags[flag].value
            if flag in texts or value is not None:  # Only the user's own flags have defaults.
                params[name] = value
            elif complete and self.parameters[name].required and name not in _FROM_DATA:
                raise UsageError(f"--{flag} is needed: the parameter {name} has no default.")
        return params

    def memory(self, texts: Texts) -> Memory:
        specs = {name: loading.portable(spec) for name, spec in self._sources.specs.items()}
        own = [name for name in self._only_own if name in texts]
        return Memory(
            specs.get("model"),
            specs.get("data"),
            options={k: texts[k] for k in self._options if k in texts and k not in FLEETING},
            params={name: texts[flag] for name, flag in self._flag_of.items() if flag in texts},
            own={name: texts[name] if _harmless(self._own[name]) else [] for name in own},
        )


def _is_field(name: str, parameter: Parameter) -> bool:
    """Whether it means the `Config` field of its name, as `freeze: bool` does not."""
    if name not in {field.name for field in dataclasses.fields(Config)}:
        return False
    if parameter.parser is None or parameter.parser.label == "VALUE":
        return True
    return parameter.parser.boolean == (FIELDS[name].metadata["kind"] is bool)


def _harmless(flag: flags.Flag) -> bool:
    """Whether the flag takes only numbers, truth values or fixed choices."""
    kinds = (flags.BooleanParser, flags.IntegerParser, flags.FloatParser, flags.EnumParser)
    return isinstance(flag.parser, (*kinds, flags.EnumClassParser))
