"""SGLang's `dump_loader`: the value that an earlier run dumped at this step."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from distobs.dumper.naming import process
from distobs.dumper.script_dumper import dumper
from distobs.model import dump_format

VARIABLE = "SGLANG_DUMP_LOADER_DIR"


class DumpLoader:
    """Lists each folder once, and keeps the fields in its files' names. For the script's thread."""

    def __init__(self) -> None:
        self._files: dict[str, dict[Path, dict[str, Any]]] = {}

    @property
    def enable(self) -> bool:
        return bool(os.environ.get(VARIABLE))

    def load(self, name: str, **tags: object) -> Any:
        """The one record of that name and tags at the dumper's step; this rank's, if several ranks have one."""
        folder = os.environ.get(VARIABLE)
        if not folder:
            raise ValueError(f"set {VARIABLE} to the folder of a run")
        if folder not in self._files:
            self._files[folder] = {path: dump_format.parse_file_name(path.name) for path in Path(folder).glob("*.pt")}
        step = dumper.status()["step"]
        wanted = dump_format.parse_file_name(dump_format.file_name({"name": name, **tags})).items()
        ranks = {
            path: fields["rank"]
            for path, fields in self._files[folder].items()
            if wanted <= fields.items() and "rank" in fields and dump_format.step_of(fields) == step
        }
        paths = [path for path, rank in ranks.items() if len(ranks) == 1 or rank == process.position().rank]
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
