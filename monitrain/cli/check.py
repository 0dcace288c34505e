"""`monitrain check`."""

from monitrain.cli import startup, terminal
from monitrain.cli.call import Call
from monitrain.cli.job import open_job


def run(call: Call) -> None:
    job = open_job(call)
    train, test = job.data()
    startup.load_tensorflow()
    job.config = job.watch.scheduled(job.config, train)
    terminal.say(job.trainer(job.watch.hooks()).check(train, test))
