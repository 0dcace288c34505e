"""Run directories: saving, finding, restoring and borrowing from checkpoints."""

from monitrain.checkpoints.catalog import Checkpoint, find_checkpoint, list_checkpoints
from monitrain.checkpoints.checkpointer import Checkpointer
from monitrain.checkpoints.reading import read_variables
from monitrain.checkpoints.record import read_record, write_json, write_record
from monitrain.checkpoints.restoring import load
from monitrain.checkpoints.warm import WarmStartReport, warm_start

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "WarmStartReport",
    "find_checkpoint",
    "list_checkpoints",
    "load",
    "read_record",
    "read_variables",
    "warm_start",
    "write_json",
    "write_record",
]
