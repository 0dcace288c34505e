"""The ways to run a step. Each says whether it supports one, and prepares it.

`session_call` runs one signature on TensorFlow's own kernels. `xla` compiles many steps as a loop.
"""
