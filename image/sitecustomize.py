"""With PYTHONPATH=/distobs, a container's first Python process starts here.

It gives the process, and so its children, the variables that `distobs env` would print, and the PYTHONPATH that
bin/keep-pythonpath has noted. Then distobs's own sitecustomize takes over. It must stay valid for any Python 3.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_BOOT = os.path.realpath(os.path.join(_HERE, "boot"))


def _is_here(path):
    return bool(path) and os.path.abspath(path) == _HERE


def _kept_paths():
    try:
        with open(os.path.join(_HERE, "pythonpath"), "rb") as file:
            text = os.fsdecode(file.read())
    except OSError:
        return []
    return [path for path in text.split(os.pathsep) if not _is_here(path)] if text else []


def _in_our_place(paths, others):
    return [each for path in paths for each in (others if _is_here(path) else [path])]


def _set_up():
    kept = _kept_paths()
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    boot = [] if _BOOT in given else [_BOOT]  # under `distobs run` it is there already, and is what has called us
    os.environ["PYTHONPATH"] = os.pathsep.join(boot + _in_our_place(given, kept))
    os.environ["_DISTOBS_PYTHON"] = os.path.join(_HERE, "python", "bin", "python3")
    sys.path[:] = boot + _in_our_place(sys.path, [os.path.abspath(path) for path in kept])
    sys.path_importer_cache.pop(_HERE, None)


def _hand_over():
    """If no sitecustomize is left to find, `site` takes the ImportError as it always does."""
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except BaseException:
        sys.modules["sitecustomize"] = own  # the import system removes it
        raise


_set_up()
_hand_over()
