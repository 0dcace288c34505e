"""Whole steps under XLA.

`flatten` inlines a step, `obstacles` says what keeps it from XLA, and `translate` rebuilds it from
the `forms` that match the CPU kernels. `call` compiles that over a session's variables: as a `loop`
of many steps for the Trainer, or as a `single` run for a session.
"""
