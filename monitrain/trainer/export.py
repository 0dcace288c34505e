"""Writes a model's inference graph and live weights as a SavedModel."""

import os
import pathlib
import tempfile
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import tensorflow as tf

from monitrain import files, records
from monitrain._tf.graph import config_of
from monitrain.errors import UsageError
from monitrain.model import Model
from monitrain.trainer.export_graph import ServingGraph

_MANIFEST = "assets.extra/monitrain.json"


def export_model(
    model: Model,
    session: tf.compat.v1.Session,
    path: files.Path,
    feeds: Mapping[tf.Tensor, Any] = MappingProxyType({}),
    session_config: tf.compat.v1.ConfigProto | None = None,
) -> str:
    """Write a SavedModel whose `serving_default` maps the inputs it needs to `model.outputs`.

    Args:
        model: Its graph is only read.
        session: Holds the variables' values.
        path: A new or empty directory, or an earlier export. It never holds part of an export.
        feeds: Values to build in, beside `training=False`.
        session_config: For the session that writes the export. By default, that of `session`.

    Returns:
        The absolute path.
    """
    if files.is_url(os.fspath(path)):
        raise UsageError(
            f"Cannot export to {os.fspath(path)!r}, as only a local directory can be replaced "
            "atomically. Export to a local path, then copy it."
        )
    target = pathlib.Path(path).resolve()
    with files.explained(f"export to {target}"):
        _require_replaceable(target)
        serving = ServingGraph(model, session, feeds)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            draft = pathlib.Path(scratch, "new")
            serving.save(str(draft), session_config or config_of(session))
            _write_manifest(draft)
            for part in (*draft.rglob("*"), draft):
                files.sync(str(part))
            _swap_in(draft, target)
        files.sync(str(target.parent))
    return files.absolute(path)


def _contents(directory: pathlib.Path) -> set[str]:
    found = (part for part in directory.rglob("*") if not part.is_dir())
    return {part.relative_to(directory).as_posix() for part in found}


def _write_manifest(directory: pathlib.Path) -> None:
    """List the export's files, so that a later export replaces these and never anyone else's."""
    records.write_versioned(directory / _MANIFEST, {"files": sorted(_contents(directory))})


def _require_replaceable(target: pathlib.Path) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    try:
        manifest = records.read_versioned(str(target / _MANIFEST)) or {}
        written = {_MANIFEST, *manifest["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        problem = "exists and is not an earlier export"
    else:
        added = sorted(_contents(target) - written)
        if not added:
            return
        problem = f"holds {added[0]!r}, which was not part of the earlier export"
    raise UsageError(f"{target} {problem}. Export to a new directory, or move this one away.")


def _swap_in(draft: pathlib.Path, target: pathlib.Path) -> None:
    earlier = draft.with_name("earlier")
    try:
        if target.exists():
            target.rename(earlier)
        draft.rename(target)
    except BaseException:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        raise
