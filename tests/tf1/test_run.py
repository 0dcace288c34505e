"""The process that `monitrain run` makes. `np.float` shows cheaply who gets the old modules."""

import signal

import pytest

from tests.tf1.running import python, run, write

IS_OLD = "import numpy\nOLD = 'float' in dir(numpy)\n"


def test_the_process_is_the_scripts(tmp_path):
    script = """
        import sys
        print(sys.argv, __name__, sys.path[0], input(), sys.modules["__main__"].__file__)
        print([name for name in ("tensorflow", "numpy", "absl") if name in sys.modules])
        sys.exit(7)
    """
    write(tmp_path, {"a b.py": script})
    arguments = ["a b.py", "--help", "--check", "--", "-m", "x y"]
    ours, stock = run(tmp_path, *arguments, stdin="hi"), python(tmp_path, *arguments, stdin="hi")
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, stock.stdout, "")


def test_a_traceback_is_as_without_monitrain(tmp_path):
    write(tmp_path, {"main.py": "import helper", "helper.py": "import json\n1 / 0"})
    assert run(tmp_path, "main.py").stderr == python(tmp_path, "main.py").stderr != ""


def test_a_signal_ends_it_as_it_would_the_script(tmp_path):
    write(tmp_path, {"main.py": "import signal; signal.raise_signal(signal.SIGTERM)"})
    assert run(tmp_path, "main.py").returncode == -signal.SIGTERM


@pytest.mark.parametrize(("flags", "library"), [([], False), (["--library", "x,lib"], True)])
def test_a_library_is_old_code_only_if_named(tmp_path, flags, library):
    files = {
        "main.py": "import lib.part, own.part; print(lib.part.OLD, own.part.OLD)",
        "own/part.py": IS_OLD,
        "site-packages/lib/part.py": IS_OLD,
    }
    write(tmp_path, files)
    assert run(tmp_path, *flags, "main.py").stdout == f"{library} True\n"


def test_a_library_installed_beside_the_script_is_still_a_library(tmp_path):
    files = {
        "main.py": "import lib, own; print(lib.OLD, own.OLD)",
        "own.py": IS_OLD,
        "lib.py": IS_OLD,
        "lib-1.0.dist-info/RECORD": "lib.py,,",
    }
    write(tmp_path, files)
    assert run(tmp_path, "main.py").stdout == "False True\n"


def test_the_package_that_m_names_is_old_code_though_installed(tmp_path):
    main = "import sys; from . import part; print(part.OLD, __name__, sys.argv[1:])"
    write(tmp_path, {"site-packages/lib/main.py": main, "site-packages/lib/part.py": IS_OLD})
    assert run(tmp_path, "-m", "lib.main", "--check").stdout == "True __main__ ['--check']\n"


def test_child_processes_and_dynamic_imports_are_old_code(tmp_path):
    script = """
        import importlib, multiprocessing, subprocess, sys

        def show():
            import numpy
            print(numpy.float.__name__, flush=True)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=show)
            child.start()
            child.join()
            subprocess.run([sys.executable, "-c", "import main; main.show()"])
            exec("import numpy; print(numpy.float.__name__)", {})
            print(importlib.import_module("numpy").float.__name__, __import__("numpy").int(2.5))
    """
    write(tmp_path, {"main.py": script})
    assert run(tmp_path, "main.py").stdout == "float\nfloat\nfloat\nfloat 2\n"


def test_the_installations_own_sitecustomize_still_runs(tmp_path):
    write(tmp_path, {"main.py": "import os; print(os.SEEN)"})
    write(tmp_path, {"site-packages/sitecustomize.py": "import os; os.SEEN = 1"})
    assert run(tmp_path, "main.py").stdout == "1\n"


@pytest.mark.parametrize(
    "code",
    [
        "print 'x'",
        "import helper",
        "import cPickle",
        "xrange(3)",
        "{}.iteritems()",
        "len(map(int, '12'))",
        "{1: 2}.keys()[0]",
        "iter([1]).next()",
    ],
)
def test_python_2_is_named(tmp_path, code):
    write(tmp_path, {"main.py": code, "helper.py": "try: pass\nexcept OSError, error: pass"})
    done = run(tmp_path, "main.py")
    assert done.returncode == 1
    assert "This is Python 2 code" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the program"),
        (["-m"], "Name the program"),
        (["missing.py"], "There is no file 'missing.py'"),
        (["--epochs=3", "main.py"], "own flags come after its name"),
        (["--check_feeds=wran", "main.py"], "Did you mean 'warn'"),
        (["--fast=never", "main.py"], "takes true or false"),
        (["--library=tf-slim", "main.py"], "as an import statement would"),
        (["--check", "-m", "absent.train"], "There is no module 'absent.train'"),
    ],
)
def test_a_wrong_command_names_the_fix(tmp_path, arguments, message):
    write(tmp_path, {"main.py": "print('ran')"})
    done = run(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_a_missing_extra_names_the_install_command(tmp_path):
    script = """
        import sys
        import monitrain as mt
        sys.modules["tf_keras"] = sys.modules["keras"] = None
        mt.tf1.enable()
    """
    write(tmp_path, {"main.py": script})
    assert 'pip install ".[tf1]"' in python(tmp_path, "main.py").stderr


def test_scipys_image_functions_give_what_scipy_1_1_gave(tmp_path):
    script = """
        import numpy as np
        import scipy.misc
        from scipy.sparse.linalg.eigen.arpack import eigsh

        ramp = np.arange(8.0).reshape(2, 4)
        scipy.misc.imsave("ramp.png", ramp)
        read = scipy.misc.imread
        print(read("ramp.png").tolist(), read("ramp.png", mode="RGB").shape)
        print(scipy.misc.imresize(ramp, 50).tolist(), scipy.misc.imresize(ramp, (1, 3)).tolist())
    """
    write(tmp_path, {"main.py": script})
    assert run(tmp_path, "main.py").stdout.splitlines() == [
        "[[0, 36, 73, 109], [146, 182, 219, 255]] (2, 4, 3)",
        "[[99, 156]] [[84, 128, 171]]",
    ]


def test_sigterm_saves_an_estimator_and_ends_the_program(tmp_path):
    script = """
        import signal
        import tensorflow.compat.v1 as tf

        class Preempt(tf.train.SessionRunHook):
            runs = 0

            def after_run(self, context, values):
                self.runs += 1
                if self.runs == 3:
                    signal.raise_signal(signal.SIGTERM)

        def model(features, mode):
            step = tf.train.get_global_step().assign_add(1)
            return tf.estimator.EstimatorSpec(mode, loss=features, train_op=step)

        tf.estimator.Estimator(model, "run").train(lambda: tf.zeros(()), [Preempt()], steps=99)
        print("carried on")
    """
    write(tmp_path, {"main.py": script})
    done = run(tmp_path, "main.py")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, ""), done.stderr
    assert (tmp_path / "run" / "model.ckpt-3.index").exists()
