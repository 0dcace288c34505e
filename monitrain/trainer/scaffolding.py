"""How a Trainer's sessions are initialised and saved."""

from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.config import Config
from monitrain.feeds import Request
from monitrain.session.savers import saves_everything
from monitrain.trainer.initial_values import warm_start
from monitrain.trainer.program import Program

_KEYS = v1.GraphKeys
_PARTS = ("__monitrain_scaffolds",)  # Collections under a tuple stay out of saved graphs.
_INITIALISING = "the variables' initialisers (set such a variable from a hook instead)"


class Scaffold(v1.train.Scaffold):
    """Makes its ops in `finalize`, when hooks have added their own variables.

    A stock Scaffold would reuse the ops of an earlier session, which miss newer variables.
    """

    def __init__(self, program: Program, config: Config) -> None:
        super().__init__()
        self._program, self._options = program, config

    def finalize(self) -> "Scaffold":
        if self.init_op is None:
            program = self._program
            parts, feeds = self._parts(), program.initial_draw()
            initialisers = [parts["init_op"], parts["local_init_op"]]
            if problem := program.checker.problems([Request(_INITIALISING, initialisers, feeds)]):
                raise problem
            super().__init__(
                init_feed_dict=feeds,
                init_fn=lambda _, session: warm_start(program, self._options, session),
                **parts,
            )
        return super().finalize()

    def _parts(self) -> dict[str, Any]:
        """Made once for a graph, so that one which is trained again and again does not grow."""
        kinds = (_KEYS.GLOBAL_VARIABLES, _KEYS.LOCAL_VARIABLES, _KEYS.TABLE_INITIALIZERS)
        key = (self._options.keep_checkpoints, *(len(v1.get_collection(kind)) for kind in kinds))
        made = dict(v1.get_collection(_PARTS))
        if key not in made:
            nothing = tf.constant([], tf.string)  # Asking each variable if it is ready is slow.
            local = [
                v1.train.Scaffold.default_local_init_op(),
                *v1.get_collection(_KEYS.LOCAL_INIT_OP),
            ]
            shared = [resource.create for resource in v1.get_collection(_KEYS.RESOURCES)]
            imported = v1.get_collection("saved_model_initializers")
            made[key] = {
                "init_op": tf.group(v1.global_variables_initializer(), shared, imported),
                "local_init_op": tf.group(local),
                "ready_op": nothing,
                "ready_for_local_init_op": nothing,
                "summary_op": nothing,
                "saver": self._choose_saver(),
            }
            v1.add_to_collection(_PARTS, (key, made[key]))
        return made[key]

    def _choose_saver(self) -> v1.train.Saver:
        """The graph's own, unless it leaves variables out or `keep_checkpoints` was changed."""
        own, keep = v1.get_collection(_KEYS.SAVERS), self._options.keep_checkpoints
        if len(own) == 1 and keep == Config.keep_checkpoints and saves_everything(own[0]):
            return own[0]
        return v1.train.Saver(sharded=True, max_to_keep=keep)
