"""Run directories: saving, finding, restoring and warm starting from checkpoints."""

from monitrain.checkpoints.catalog import find_checkpoint, list_checkpoints
from monitrain.checkpoints.checkpoint import Checkpoint
from monitrain.checkpoints.checkpointer import Checkpointer
from monitrain.checkpoints.reading import read_variables
from monitrain.checkpoints.restoring import find_intact, load
from monitrain.checkpoints.warm import WarmStartReport, warm_start
from monitrain.records import read_record, write_json, write_record

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "WarmStartReport",
    "find_checkpoint",
    "find_intact",
    "list_checkpoints",
    "load",
    "read_record",
    "read_variables",
    "warm_start",
    "write_json",
    "write_record",
]
