"""Whose code a file is: the user's, a library's, a training framework's, or the machinery under them all."""

import re
from functools import lru_cache

# The higher, the more it tells the user.
MACHINERY = 0
FRAMEWORK = 1
LIBRARY = 2
USER = 3

# DDP waits in C++, so the innermost frame is then in one of these files.
WAITS_OF_DDP = ("/torch/autograd/graph.py", "/torch/nn/parallel/distributed.py")

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MACHINERY = re.compile(
    r"^<(?!string>|stdin>|ipython)"
    r"|/(site|dist)-packages/torch/"
    r"|/torch/(_\w+|nn|autograd|distributed|optim|utils|amp|cuda|multiprocessing|futures|fx)[/.]"
    r"|/distobs/(probe|_boot|debug)/"
    r"|/torchinductor_[^/]*/"
)
_FRAMEWORKS = "(transformers|accelerate|lightning|lightning_fabric|pytorch_lightning|deepspeed)"
# Installed, or in a checkout that keeps its package under src/.
_FRAMEWORK = re.compile(rf"/((site|dist)-packages|(transformers|accelerate|(pytorch-)?lightning)/src)/{_FRAMEWORKS}/")
# They keep a process alive and call into it. RLlib is a job of its own. Cython names Ray's files as in its repository.
_ACTOR_RUNTIME = re.compile(r"/(site|dist)-packages/(ray|monarch)/(?!rllib/)|\bpython/ray/[\w/]+\.(pyx|pxi)$")
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python\d\.\d+t?/")


def library_path(file: str) -> str:
    """Its path within the installed packages or the standard library, such as `http/client.py`; else empty."""
    for folder in (_INSTALLED, _STANDARD_LIBRARY):
        if matches := list(folder.finditer(file)):
            return file[matches[-1].end() :]
    return ""


def is_probe(file: str) -> bool:
    """Whether its frames are left out of the stacks that are shown."""
    return "/distobs/probe/" in file or "/distobs/_boot/" in file


@lru_cache(maxsize=4096)
def is_actor_runtime(file: str) -> bool:
    return bool(_ACTOR_RUNTIME.search(file))


@lru_cache(maxsize=4096)
def origin(file: str) -> int:
    if _MACHINERY.search(file):
        return MACHINERY
    if _FRAMEWORK.search(file) or is_actor_runtime(file):
        return FRAMEWORK
    # `<string>` may be a script given with -c, but more often is how multiprocessing starts a child.
    if file == "<string>" or _INSTALLED.search(file):
        return LIBRARY
    return MACHINERY if _STANDARD_LIBRARY.search(file) else USER


def site_of(frames: list[tuple[str, int, str]]) -> list[tuple[str, int, str]]:
    """Of a stack, the innermost line of those that tell the user most, and the innermost one of a library below it."""
    outside = [frame for frame in frames if origin(frame[0]) != MACHINERY]
    own = max(outside, key=lambda frame: origin(frame[0]), default=None)
    return list(dict.fromkeys([own, outside[0]])) if own else []
