"""`monitrain info`."""

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.cli.invocation import Invocation
from monitrain.flags.values import as_text


def run(invocation: Invocation) -> None:
    flags.DEFINE_bool("json", False, "Print JSON.", invocation.flags)
    invocation.parse()
    startup.load_tensorflow()
    from monitrain.diagnostics.runtime import runtime_info

    info = runtime_info()
    if invocation.flags.json:
        terminal.say_json(info)
    else:
        terminal.say_table(["Item", "Value"], [(k, as_text(v)) for k, v in info.items()])
