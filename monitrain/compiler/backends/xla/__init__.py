"""Many steps as one compiled loop.

`flatten` inlines a step, `obstacles` says what keeps it from XLA, `translate` rebuilds it from the
`forms` that match the CPU kernels, and `loop` compiles and runs it.
"""
