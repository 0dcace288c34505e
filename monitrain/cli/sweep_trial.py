"""The Python that runs a script for one trial of `monitrain sweep`."""

import functools
import os
import pickle
import runpy
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monitrain.errors import UsageError
from monitrain.sweeps import directory, sources
from monitrain.sweeps.scripts.arguments import GridFlags
from monitrain.tf1.loading import after_import

if TYPE_CHECKING:
    from monitrain.sweeps.scripts.sweeping import ScriptTask

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def run(task: "ScriptTask", files: sources.Sources) -> None:
    """Run the script as `python` would, but in the trial's view of the working directory."""
    grid = GridFlags(task.added)

    def or_refuse(check: Callable[[], None], **notes: Any) -> None:
        """End at once, as the script might catch an error and go on to do the harm."""
        try:
            check()
        except UsageError as error:
            directory.amend(task.place, refusal=str(error), **notes)
            print(error, file=sys.stderr)
            os._exit(1)

    check_flags = functools.partial(or_refuse, grid.require_known, unfit=True)

    def before_write(path: str, kind: str) -> None:
        if (kind == "events" or "tfevents" in path) and grid.parsed():
            check_flags()
        or_refuse(lambda: task.workspace.before_write(path, kind))

    def watch_tensorflow() -> None:
        import tensorflow as tf

        from monitrain._tf.writes import before_writes

        before_writes(before_write)
        stock = tf.compat.v1.Session.__init__

        @functools.wraps(stock)
        def start_session(*args: Any, **kwargs: Any) -> None:
            if grid.parsed():  # The last moment before training.
                check_flags()
            stock(*args, **kwargs)

        tf.compat.v1.Session.__init__ = start_session

    files.record(task.place, directory.read(task.place / sources.RECORD))
    grid.watch()
    after_import("tensorflow", watch_tensorflow)
    after_import("h5py", lambda: _watch_h5py(before_write))
    sys.addaudithook(functools.partial(_audit, before_write, task.workspace.own))
    sys.dont_write_bytecode = True
    os.chdir(task.workspace.cwd)
    os.environ["PWD"] = os.getcwd()
    try:
        _run_program(task.program)
    except SystemExit:
        check_flags()
        raise
    check_flags()


def _run_program(program: list[str]) -> None:
    if program[0] == "-m":
        sys.argv = program[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, path = program, os.path.abspath(program[0])
        sys.path.insert(0, os.path.dirname(path))
        runpy.run_path(path, run_name="__main__")


def _audit(notify: Callable[[str, str], None], own: list[Any], event: str, args: Any) -> None:
    """Python's own changes to files. A path relative to a descriptor is `shutil.rmtree`'s."""
    if event == "open":
        paths, kind = args[:1] if args[2] & _WRITING else (), "file"
    elif event in ("os.mkdir", "os.remove", "os.rmdir", "os.rename") and args[-1] == -1:
        paths, kind = args[: 1 + (event == "os.rename")], "entry"
    elif event == "shutil.rmtree":
        paths, kind = args[:1], "tree"
    else:
        if event == "tempfile.mkdtemp":
            own.append(os.path.realpath(args[0]))
        return
    for path in paths:
        if not isinstance(path, int):
            notify(os.fsdecode(path), kind)


def _watch_h5py(notify: Callable[[str, str], None]) -> None:
    """Keras saves weights through it."""
    file = sys.modules["h5py"].File
    stock = file.__init__

    def open_file(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "r" and isinstance(name, str | bytes | os.PathLike):
            notify(os.fsdecode(name), "checkpoints")
        stock(self, name, mode, *args, **kwargs)

    file.__init__ = open_file


if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as orders:
        task, files = pickle.load(orders)
    run(task, files)
