"""`monitrain check`."""

from monitrain.cli import startup, terminal
from monitrain.cli.experiment import read_experiment
from monitrain.cli.invocation import Invocation


def run(invocation: Invocation) -> None:
    experiment = read_experiment(invocation)
    train, test = experiment.data()
    startup.load_tensorflow()
    experiment.config = experiment.best.with_evaluations(experiment.config, train)
    terminal.say(experiment.trainer(experiment.best.hooks()).check(train, test))
