"""Python runs this as it starts, in the program of `monitrain run` and in its child processes.

A child may be another Python, so this has no annotations, which Python 2 cannot read.
"""

import json
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def enable_tf1():  # type: () -> None
    import importlib.util

    if not importlib.util.find_spec("monitrain"):  # The parent ran from a checkout.
        sys.path.append(os.path.normpath(os.path.join(HERE, "..", "..", "..")))
    from monitrain.compiler import kernels
    from monitrain.tf1 import enable, loading

    kernels.stop_asking_for_huge_pages()
    loading.before_import("tensorflow", configure_tensorflow)
    loading.around_import("tensorflow", load_quietly)
    enable()
    trace = os.environ.pop("MONITRAIN_PROFILE", None)  # Child processes are not profiled.
    if trace:
        from monitrain.cli import profile

        loading.after_import("tensorflow", lambda: profile.follow_script(trace))


def configure_tensorflow():  # type: () -> None
    from monitrain.cli import startup
    from monitrain.tf1 import settings

    kernels = "TF_ENABLE_ONEDNN_OPTS"
    left_to_tensorflow = not settings.read().fast and kernels not in os.environ
    startup.configure()
    if left_to_tensorflow:
        os.environ.pop(kernels, None)


def load_quietly():  # type: ignore[no-untyped-def]
    from monitrain.cli import startup

    return startup.importing_tensorflow()


def run_hidden_sitecustomize():  # type: () -> None
    """This file is ahead of any that the installation has."""
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        sys.modules["sitecustomize"] = this
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != HERE]
if json.loads(os.environ.get("MONITRAIN_TF1", "{}")).get("prefix") == sys.prefix:
    enable_tf1()
run_hidden_sitecustomize()
