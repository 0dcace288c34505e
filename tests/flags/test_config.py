import dataclasses
import pathlib

import pytest
from absl import flags

import monitrain as mt


def parsed(*arguments, values=None, **defaults):
    values = flags.FlagValues() if values is None else values
    holder = mt.flags.define(values, **defaults)
    values(["program", *arguments])
    return holder.config()


def test_no_flags_give_the_defaults():
    assert parsed() == mt.Config()
    warm = mt.WarmStart("a", exclude=["head"])
    assert parsed(epochs=3, warm_start=warm) == mt.Config(epochs=3, warm_start=warm)


def test_every_kind_of_field_is_parsed():
    config = parsed(
        *["--run_dir=~/a", "--last_step=1e4", "--noshuffle", "--save_every_secs=none"],
        *["--freeze=conv{1,2}", "--freeze=bias", "--warm_start=old", "--warm_start_rename=a=b"],
    )
    assert config == mt.Config(
        run_dir=pathlib.Path.home() / "a",
        last_step=10_000,
        shuffle=False,
        save_every_secs=None,
        freeze=["conv{1,2}", "bias"],
        warm_start=mt.WarmStart("old", rename={"a": "b"}),
    )


def test_a_flag_file_that_absl_writes_gives_the_same_config(tmp_path):
    values = flags.FlagValues()
    config = parsed("--noprogress", "--seed=0", "--freeze=a", "--freeze=b", values=values)
    values.append_flags_into_file(tmp_path / "flags")
    assert parsed(f"--flagfile={tmp_path / 'flags'}") == config


@pytest.mark.parametrize("first", [True, False])
def test_the_users_own_flag_stays_and_gives_the_value(first):
    values = flags.FlagValues()
    holder = None if first else mt.flags.define(values)
    own = flags.DEFINE_integer("batch_size", 7, "Mine.", flag_values=values)
    flags.DEFINE_bool("freeze", True, "Something else.", flag_values=values)
    flags.DEFINE_string("run_dir", "", "Unset.", flag_values=values)
    holder = holder or mt.flags.define(values)
    values(["program"])
    assert holder.config() == mt.Config(batch_size=7)
    values(["program", "--batch_size=9"])
    assert own.value == holder.config().batch_size == 9
    assert holder.config(batch_size=3).batch_size == 3


def test_mistakes_are_named():
    with pytest.raises(mt.UsageError, match="Did you mean 'epochs'"):
        parsed(epoch=3)
    with pytest.raises(mt.UsageError, match="--warm_start_include needs --warm_start"):
        parsed("--warm_start_include=a")
    with pytest.raises(flags.IllegalFlagValueError, match=r"--epochs=1\.5"):
        parsed("--epochs=1.5")
    with pytest.raises(flags.UnparsedFlagAccessError):
        mt.flags.define(flags.FlagValues()).config()


def test_the_manual_lists_every_flag():
    manual = (pathlib.Path(__file__).parents[2] / "docs/command-line.md").read_text()
    values = flags.FlagValues()
    mt.flags.define(values)
    assert {field.name for field in dataclasses.fields(mt.Config)} <= set(values)
    assert [name for name in values if f"| `--{name}` |" not in manual] == []
