"""The model, data, parameters and `Config` that a command line describes."""

import dataclasses
import logging
import secrets
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from absl import flags

from monitrain import builtin
from monitrain.cli import loading, startup, terminal, watching
from monitrain.cli.call import Call, Texts, users_flags
from monitrain.cli.memory import FLEETING, Memory, recall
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
        hooks: The script's own.
        watch: `--keep_best` and `--patience`.
        memory: What to write in the run directory for later commands.
    """

    build: Any
    load_data: Callable[..., Any]
    config: Config
    params: dict[str, Any]
    parameters: dict[str, Parameter]
    hooks: tuple[Any, ...]
    watch: watching.Watch
    memory: Memory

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
        wanted = parameters_of(function)
        fields = vars(self.config)
        shared = {
            k: v for k, v in fields.items() if k in wanted and (v or v == 0 or wanted[k].required)
        }
        return {name: value for name, value in (self.params | shared).items() if name in wanted}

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
    script = call.script
    specs = _define_sources(call)
    heading = list(call.flags)
    watching.define(call.flags)
    functions = {name: _FIND[name](text) for name in specs if (text := call.peek(name))}
    defaults = dict(script.defaults if script else {})
    run_dir = _run_dir(call, defaults)
    earlier = recall(run_dir) if run_dir and not call.wants_help else None
    if trained and not earlier and not call.wants_help:
        raise UsageError(
            f"There is no run in {run_dir!r}. Train first, or check --run_dir."
            if run_dir
            else f"{call.name} needs --run_dir, the directory of a trained run."
        )
    if not needs_data and "data" not in functions:
        specs.pop("data", None)
    specs = _chosen(call, specs, earlier)
    functions |= {name: _FIND[name](specs[name]) for name in specs.keys() - functions.keys()}
    build = script.build if script else functions["model"]
    load_data = functions.get("data") or (script and script.load_data) or (lambda: None)
    parameters = parameters_of(load_data) | parameters_of(build)

    reserved = set(call.flags)
    own = {name: flag for name, flag in users_flags().items() if name not in reserved}
    for name, flag in own.items():
        call.flags[name] = flag
    for name in (parameters.keys() & FIELDS.keys()) - defaults.keys():
        if not parameters[name].required and parameters[name].default is not None:
            defaults[name] = parameters[name].default
    config_flags = define(call.flags, **defaults)
    flag_of = {
        name: f"model_{name}" if name in reserved else name
        for name, parameter in parameters.items()
        if name not in FIELDS and (parameter.parser or name in own)
    }
    for name, flag_name in flag_of.items():
        if flag_name not in own:
            call.flags[flag_name] = parameters[name].flag(flag_name)
    options = [*FIELDS, *watching.NAMES]
    call.parse(
        sections={
            "Flags": heading,
            "Parameters": [name for name in flag_of.values() if name not in own],
            "Options": _FOR_INFERENCE if trained else options,
            "Your flags": [name for name in own if name not in FIELDS],
        }
    )

    own_only = [name for name in own if name not in options and name not in flag_of]
    texts = _recalled(call, earlier or Memory(), specs, options, flag_of, own_only) | call.given
    flags.FLAGS.validate_all_flags()
    call.flags.validate_all_flags()
    config = config_flags.config()
    if _LENGTH & texts.keys():  # A default length must not cut short the one that was asked for.
        config = dataclasses.replace(config, **dict.fromkeys(_LENGTH - texts.keys()))
    elif specs.get("data") == "digits" and config.epochs is config.last_step is None:
        config = dataclasses.replace(config, epochs=builtin.DIGITS_EPOCHS)
    if "seed" in parameters and config.seed is None:
        config = dataclasses.replace(config, seed=secrets.randbits(31))
        texts["seed"] = [str(config.seed)]
    params = {
        name: call.flags[flag].value
        for name, flag in flag_of.items()
        if flag in texts or (flag in own and own[flag].value is not None)
    }
    for name, flag_name in flag_of.items():
        if parameters[name].required and name not in (*params, *_FROM_DATA) and not trained:
            raise UsageError(f"--{flag_name} is needed: the parameter {name} has no default.")
    memory = Memory(
        **{name: loading.portable(spec) for name, spec in specs.items()},  # type: ignore[arg-type]
        options={name: texts[name] for name in options if name in texts and name not in FLEETING},
        params={name: texts[flag] for name, flag in flag_of.items() if flag in texts},
        own={
            name: texts[name] if _harmless(own[name]) else [] for name in own_only if name in texts
        },
    )
    hooks = script.hooks if script else ()
    watch = watching.read(call.flags)
    return Job(build, load_data, config, params, parameters, hooks, watch, memory)


_FIND: dict[str, Callable[[str], Any]] = {"model": loading.find_model, "data": loading.find_data}


def _define_sources(call: Call) -> dict[str, str]:
    """Define `--model` and `--data` unless a script has settled them, and return the defaults."""
    script = call.script
    if not script:
        text = "mlp, cnn, file.py:function or package.module:function."
        flags.DEFINE_string("model", "mlp", text, call.flags)
    if not (script and script.load_data):
        text = (
            "digits, a directory of IDX files, an .npz file, file.py:function, or none if the "
            "graph reads its own input."
        )
        flags.DEFINE_string("data", loading.NO_DATA if script else "digits", text, call.flags)
    return {name: call.flags[name].default for name in _FIND if name in call.flags}


def _run_dir(call: Call, defaults: Mapping[str, Any]) -> str | None:
    own = users_flags().get("run_dir")
    typed = call.peek("run_dir")
    chosen = (own and own.value) or defaults.get("run_dir") if typed is None else typed
    return loading.expanded(chosen) if chosen else None


def _chosen(call: Call, defaults: Mapping[str, str], earlier: Memory | None) -> dict[str, str]:
    """The model and data: as given, else the run's if they name no code, else the defaults."""
    specs, needed = {}, []
    for name, default in defaults.items():
        recorded = getattr(earlier, name, None)
        if given := call.peek(name):
            specs[name] = given
        elif not earlier or (call.script and not recorded):
            specs[name] = default
        elif recorded and not loading.names_code(recorded):
            specs[name] = recorded
        else:
            needed.append((name, recorded))
    if needed:
        names = " and ".join(f"--{name}" for name, _ in needed)
        why = (
            "monitrain runs no code just because a run directory names it. If you trust this, run"
            if any(recorded for _, recorded in needed)
            else "a script trained this run, so its directory does not tell. For example"
        )
        command = call.command(*(f"--{name}={spec or 'FILE.py:FUNCTION'}" for name, spec in needed))
        raise UsageError(f"Give {names}: {why}:\n  {terminal.plain(command)}")
    return specs


def _recalled(
    call: Call,
    earlier: Memory,
    specs: Mapping[str, str],
    options: Iterable[str],
    flag_of: Mapping[str, str],
    own: Iterable[str],
) -> Texts:
    """Set, announce and return the run's flags that the command line leaves out."""
    overruled = {*call.given, *FLEETING, *(_LENGTH if _LENGTH & call.given.keys() else ())}
    texts = {name: earlier.options[name] for name in options if name in earlier.options}
    texts |= {
        flag: earlier.params[name] for name, flag in flag_of.items() if name in earlier.params
    }
    for name in own:
        if earlier.own.get(name) and _harmless(call.flags[name]):
            texts[name] = earlier.own[name]
        elif name in earlier.own and name not in overruled:
            logger.warning("This run was trained with --%s, which now has its default.", name)
    texts = {name: values for name, values in texts.items() if name not in overruled}
    sources = {k: [v] for k, v in specs.items() if k not in call.given and getattr(earlier, k)}
    if shown := [f"--{k}={text}" for k, values in (sources | texts).items() for text in values]:
        terminal.say(f"From the run: {terminal.plain(shlex.join(shown))}", sys.stderr)
    call.assign(texts)
    return texts


def _harmless(flag: flags.Flag) -> bool:
    """Whether the flag takes only numbers, truth values or fixed choices."""
    kinds = (flags.BooleanParser, flags.IntegerParser, flags.FloatParser, flags.EnumParser)
    return isinstance(flag.parser, (*kinds, flags.EnumClassParser))
