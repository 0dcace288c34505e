import json

from monitrain.cli import app
from tests.cluster.stage import Cluster, Process, on_stage, until
from tests.support import curve_steps


def command(*words):
    return lambda: app.run(list(words))


@on_stage
def test_train_takes_its_role_and_evaluate_watches(directory):
    run_dir = directory / "run"
    cluster = Cluster(directory, chief=1, worker=1, ps=1)
    homeless = cluster.start("worker0", command("train"))
    assert homeless.result() and "needs --run_dir" in homeless.log

    flags = [f"--run_dir={run_dir}", "--last_step=300", "--save_every_steps=100"]
    train = command("train", *flags, "--keep_best=accuracy")
    tasks = cluster.start_all(train)
    until(lambda: "Run directory" in tasks["chief0"].log)
    watcher = Process(directory, "watch", command("evaluate", flags[0], "--watch"))
    for name, task in tasks.items():
        assert task.result() == 0 and "Stopped at step 300 (last_step)." in task.log
        assert ("Run directory" in task.log) == (name == "chief0")
    accuracy = json.loads((run_dir / "result.json").read_text())["metrics"]["accuracy"]
    assert watcher.result() == 0
    assert watcher.log.splitlines()[-1].startswith("step 300") and f"{accuracy:.4g}" in watcher.log
    assert curve_steps(run_dir / "evaluator", "accuracy")[-1] == 300
