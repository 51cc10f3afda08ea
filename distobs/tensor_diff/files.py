"""Loads one file of a dump, without running anything that is in it."""

from __future__ import annotations

import importlib
import os
import pickle
import re
import stat
import warnings
from typing import Any, NamedTuple, cast

import torch

from distobs.dumper.storage.shards import placement_name
from distobs.model.dump_format import VERSION, OtherVersion, OwnMeta, ShardPlace

_MAP_FROM_BYTES = 1 << 19


class CannotCompare(Exception):
    """Nothing can be said about the runs. The message is for the user."""


class UnreadableRecord(Exception):
    """One file cannot be used; the rest can."""


class Contents(NamedTuple):
    value: Any
    meta: dict[str, Any]  # SGLang's keys, the tags, and what `ours` reads


def load(path: str) -> Contents:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise UnreadableRecord("it is not a regular file")
        saved = _unpickle(path, mapped=found.st_size >= _MAP_FROM_BYTES)
    except FileNotFoundError:
        raise UnreadableRecord("it is missing") from None
    except (PermissionError, NotADirectoryError) as error:
        raise UnreadableRecord(str(error.strerror)) from None
    except UnreadableRecord:
        raise
    except Exception as error:  # a damaged file can make torch raise anything
        if refused := re.search(r"GLOBAL (\S{1,200})", str(error)):
            raise UnreadableRecord(f"it holds a {refused[1]}, which is not safe to load") from None
        raise UnreadableRecord("it is damaged, or was not written by torch.save") from None
    if not (isinstance(saved, dict) and "value" in saved and isinstance(saved.get("meta"), dict)):
        return Contents(saved, {})
    version = ours(saved["meta"]).get("version", VERSION)
    if not isinstance(version, int) or version != VERSION:
        raise CannotCompare(OtherVersion(path, version))
    return _unwrap(saved["value"], saved["meta"])


def ours(meta: dict[str, Any]) -> OwnMeta:
    found = meta.get("distobs")
    return cast(OwnMeta, found if isinstance(found, dict) else {})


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


def _unwrap(value: Any, meta: dict[str, Any]) -> Contents:
    """SGLang saves a DTensor as it is; this describes it the way that our files do."""
    if type(value).__name__ != "DTensor":
        return Contents(value, meta)
    try:
        placements = [placement_name(each, value.ndim) for each in value.placements]
        shard = ShardPlace(global_shape=list(value.shape), mesh=value.device_mesh.mesh.tolist(), placements=placements)
        return Contents(value._local_tensor, meta | {"distobs": OwnMeta(shard=shard)})
    except Exception:
        raise UnreadableRecord("it holds a DTensor whose placements cannot be read") from None
