"""`monitrain info`."""

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.cli.call import Call
from monitrain.flags.values import as_text


def run(call: Call) -> None:
    flags.DEFINE_bool("json", False, "Print JSON.", call.flags)
    call.parse()
    startup.load_tensorflow()
    from monitrain.diagnostics.runtime import runtime_info

    info = runtime_info()
    if call.flags.json:
        terminal.say_json(info)
    else:
        terminal.say_table(["Item", "Value"], [(k, as_text(v)) for k, v in info.items()])
