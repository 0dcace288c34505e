"""Evaluation and prediction in a live session, for `EvalHook` and the Trainer alike."""

from monitrain.runtime.evaluation.batches import Batches, open_batches, required_inputs
from monitrain.runtime.evaluation.evaluator import Evaluator
from monitrain.runtime.evaluation.predictor import Noise, Predictor
from monitrain.runtime.evaluation.setup import Feeds, Setup, eval_feeds

__all__ = [
    "Batches",
    "Evaluator",
    "Feeds",
    "Noise",
    "Predictor",
    "Setup",
    "eval_feeds",
    "open_batches",
    "required_inputs",
]
