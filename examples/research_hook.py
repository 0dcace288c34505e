"""A hook for research code: it has a schedule, declares what it needs, and survives a resume."""

import tensorflow as tf

import monitrain as mt
from monitrain.builtin import load_data, mlp

v1 = tf.compat.v1


class GradientNormHook(mt.hooks.Hook):
    """Logs the gradient's norm, and stops the run when it has fallen far below its peak."""

    def __init__(self, every_steps, stop_at_fraction):
        super().__init__(every_steps=every_steps)
        self.stop_at_fraction = stop_at_fraction

    def begin(self):
        self.peak = 0.0
        gradients = tf.gradients(self.run.model.loss, v1.trainable_variables())
        self.fetches = tf.linalg.global_norm(gradients)

    def after_run(self, run_context, run_values):
        norm = float(run_values.results)
        self.peak = max(self.peak, norm)
        self.run.log({"gradient_norm": norm})
        if norm < self.stop_at_fraction * self.peak:
            self.run.request_stop("the gradient vanished")

    def state_dict(self):
        return {"peak": self.peak}

    def load_state_dict(self, state):
        self.peak = state["peak"]


def main(run_dir=None):
    train, test = load_data("digits")
    hook = GradientNormHook(every_steps=20, stop_at_fraction=0.1)
    config = mt.Config(run_dir=run_dir, last_step=5000, seed=0)
    result = mt.Trainer(mlp, config, hooks=[hook]).train(train, eval_data=test)
    print(f"Stopped at step {result.step}: {result.stop_reason}.")
    print(f"Held-out accuracy: {result.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
