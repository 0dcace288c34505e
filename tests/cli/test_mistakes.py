import pathlib

import pytest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("--epochs=1 train", "command comes first"),
        ("train --hiden=3", "Did you mean '--hidden'"),
        ("train --hidden=wide", "--hidden='wide' is not valid: it takes INTEGER"),
        ("train --hidden", "needs a value"),
        ("train --run_dir --epochs=1", "needs a value"),
        ("train --hidden=0", "1 unit or more"),
        ("train --batch_size=0", "1 or more"),
        ("train cnn", "Unexpected argument 'cnn'"),
        ("train --model=cn", "Did you mean 'cnn'"),
        ("train --model=line.py", "line.py:FUNCTION"),
        ("train --model=line.py:biuld", "Did you mean 'build'"),
        ("train --model=absent.py:build", "no file 'absent.py'"),
        ("train --model=absent.module:build", "no module 'absent'"),
        ("train --model=line.py:load", "must return an mt.Model"),
        ("train --data=absent", "does not exist"),
        ("train --data=line.py:calls", "must name a function"),
        ("train --data=none", "input_shape"),
        ("train --keep_best=odd", "odd:max"),
        ("train --keep_best=accurcy", "Did you mean 'accuracy'"),
        ("evaluate", "needs --run_dir"),
        ("export --run_dir=absent", "no run in 'absent'"),
        ("inspect", "Name a run directory"),
        ("inspect absent", "no run directory or checkpoint"),
        ("inspect '\x1b[31m[bold]'", r"\x1b[31m[bold]"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_run(cli, line, message):
    assert message in cli(line, 1).err
    if "accurcy" not in line:
        assert not list(pathlib.Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("source", "error"),
    [("import absent", ModuleNotFoundError), ("def build(): 1 / 0", ZeroDivisionError)],
)
@pytest.mark.parametrize("place", ["broken.py", "broken"])
def test_an_error_in_the_users_code_is_raised_as_it_is(cli, source, error, place):
    pathlib.Path("broken.py").write_text(source)
    with pytest.raises(error):
        cli(f"train --model={place}:build")


def test_a_parameter_without_a_default_is_asked_for_as_a_flag(cli):
    pathlib.Path("needy.py").write_text("def build(num_classes, depth: int): ...")
    assert "--depth is needed" in cli("train --model=needy.py:build", 1).err
