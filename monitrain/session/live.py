"""Which run's variables the servers of a cluster hold. A server that restarts forgets."""

import tensorflow as tf
from tensorflow.compat import v1


class LiveState:
    """Adds a mark to each task that holds some of the default graph's variables."""

    def __init__(self) -> None:
        specs = (tf.DeviceSpec.from_string(v.op.device) for v in v1.global_variables())
        tasks = {tf.DeviceSpec(spec.job, task=spec.task).to_string() for spec in specs}
        self._owner = v1.placeholder(tf.string, ())
        self._claims, self._reads = [], []
        for task in tasks:
            with tf.device(task), tf.device("/device:CPU:0"):
                mark = tf.raw_ops.VarHandleOp(
                    dtype=tf.string, shape=(), shared_name="monitrain_run"
                )
                self._claims.append(tf.raw_ops.AssignVariableOp(resource=mark, value=self._owner))
                self._reads.append(tf.raw_ops.ReadVariableOp(resource=mark, dtype=tf.string))
        self._all_set = tf.reduce_all(list(map(v1.is_variable_initialized, v1.global_variables())))

    def claim(self, session: v1.Session, directory: str) -> None:
        session.run(self._claims, {self._owner: directory})

    def owner(self, session: v1.Session) -> str | None:
        """The run directory that every task's variables belong to, if there is one."""
        try:
            owners = set(session.run(self._reads))
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None
        whole = len(owners) == 1 and session.run(self._all_set)
        return owners.pop().decode() if whole else None
