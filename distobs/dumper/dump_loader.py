"""SGLang's `dump_loader`: the value that an earlier run dumped at this step."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from distobs.dumper.core import dumper
from distobs.dumper.naming import process
from distobs.model import dump_format

VARIABLE = "SGLANG_DUMP_LOADER_DIR"


class DumpLoader:
    def __init__(self) -> None:
        self._files: dict[str, list[tuple[Path, dict[str, Any]]]] = {}

    @property
    def enable(self) -> bool:
        return bool(os.environ.get(VARIABLE))

    def load(self, name: str, **tags: object) -> Any:
        """The one record of that name and tags at the dumper's step; this rank's, if several ranks have one."""
        if not (folder := os.environ.get(VARIABLE)):
            raise ValueError(f"set {VARIABLE} to the folder of a run")
        if folder not in self._files:
            self._files[folder] = [(path, dump_format.parse_file_name(path.name)) for path in Path(folder).glob("*.pt")]
        step = dumper.status()["step"]
        wanted = dump_format.parse_file_name(dump_format.file_name({"name": name, **tags})).items()
        found = [
            (path, fields["rank"])
            for path, fields in self._files[folder]
            if wanted <= fields.items()
            and "rank" in fields
            and fields.get("forward_pass_id", fields.get("step")) == step
        ]
        paths = [path for path, rank in found if len(found) == 1 or rank == process.position().rank]
        if len(paths) != 1:
            raise LookupError(f"{folder} has {len(paths)} dumps named {name!r} with {tags} at step {step}, not one")
        content = torch.load(paths[0], weights_only=True)
        return content["value"] if isinstance(content, dict) and content.keys() == {"value", "meta"} else content


dump_loader = DumpLoader()


def __getattr__(name: str) -> Any:
    """`from distobs.dumper import dump_loader` gives this module, so it answers for the object."""
    if name not in ("load", "enable"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(dump_loader, name)
