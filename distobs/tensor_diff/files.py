"""Loads one file of a dump, without running anything that is in it."""

from __future__ import annotations

import importlib
import os
import pickle
import re
import stat
import warnings
from typing import Any, NamedTuple

import torch

from distobs.model import dump_format

_MAP_FROM_BYTES = 1 << 19


class CannotCompare(Exception):
    """Nothing can be said about the runs. The message is for the user."""


class Unreadable(Exception):
    """One file cannot be used; the rest can."""


class Contents(NamedTuple):
    value: Any
    meta: dict[str, Any]


def load(path: str) -> Contents:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise Unreadable("it is not a regular file")
        saved = _unpickle(path, mapped=found.st_size >= _MAP_FROM_BYTES)
    except FileNotFoundError:
        raise Unreadable("it is missing") from None
    except (PermissionError, NotADirectoryError) as error:
        raise Unreadable(str(error.strerror)) from None
    except Unreadable:
        raise
    except Exception as error:  # a damaged file can make torch raise anything
        if refused := re.search(r"GLOBAL (\S{1,200})", str(error)):
            raise Unreadable(f"it holds a {refused[1]}, which is not safe to load") from None
        raise Unreadable("it is damaged, or was not written by torch.save") from None
    if not (isinstance(saved, dict) and "value" in saved and isinstance(saved.get("meta"), dict)):
        return Contents(saved, {})
    version = ours(saved["meta"]).get("version", dump_format.VERSION)
    if not isinstance(version, int) or version != dump_format.VERSION:
        raise newer_format(path, version)
    return _unwrap(Contents(saved["value"], saved["meta"]))


def ours(meta: dict[str, Any]) -> dict[str, Any]:
    found = meta.get("distobs")
    return found if isinstance(found, dict) else {}


def newer_format(path: str, version: object) -> CannotCompare:
    return CannotCompare(
        f"{path} has dump format version {version!r:.20}, and this distobs reads version {dump_format.VERSION}. "
        "Upgrade distobs to read it."
    )


def _unpickle(path: str, mapped: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if "torch.distributed.tensor" not in str(error):
            raise
        importlib.import_module("torch.distributed.tensor")  # which lets weights_only load DTensors
    except (RuntimeError, OSError):
        if not mapped:
            raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True)


def _unwrap(contents: Contents) -> Contents:
    """SGLang saves a DTensor as it is; this describes it the way that our files do."""
    value, meta = contents
    if type(value).__name__ != "DTensor":
        return contents
    try:
        placements = [_placement(each) for each in value.placements]
        shard = {"global_shape": list(value.shape), "mesh": value.device_mesh.mesh.tolist(), "placements": placements}
        return Contents(value._local_tensor, meta | {"distobs": {"shard": shard}})
    except Exception:
        raise Unreadable("it holds a DTensor whose placements cannot be read") from None


def _placement(placement: Any) -> str:
    if hasattr(placement, "split_factor"):
        return f"strided_shard:{placement.dim}:{placement.split_factor}"
    if placement.is_shard():
        return f"shard:{placement.dim}"
    return f"partial:{placement.reduce_op}" if placement.is_partial() else "replicate"
