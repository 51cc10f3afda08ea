"""`distobs run` and `distobs env` put this folder first on PYTHONPATH, so every Python process of the job starts here.

Most of them are no ranks. So it imports nothing, and loads distobs only once torch is imported, in a process that
a launcher has plainly started as a worker, or when a Ray driver connects. It must stay valid for old versions of
Python 3, and must never raise.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)
_RAYS_OWN = ("_private", "autoscaler", "dashboard", "util")  # the folders of its daemons and workers


class _Finder:
    """Finds the distobs that this file belongs to, and calls back once the import of one module has finished."""

    def __init__(self, awaited: str, call_back: "Callable[[], None]") -> None:
        self._awaited = awaited
        self._call_back = call_back
        self._finding = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == "distobs" and sys.version_info >= _OLDEST_PYTHON:  # this interpreter may have another, or none
            machinery = sys.modules["_frozen_importlib_external"]
            return machinery.spec_from_file_location(name, os.path.join(os.path.dirname(_HERE), "__init__.py"))
        if name != self._awaited or self._finding:  # another hook may ask all finders again
            return None
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        self._finding = True
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding = False
        if spec is not None and hasattr(spec.loader, "__dict__"):
            self._call_back_after(spec.loader)
        return spec

    def _call_back_after(self, loader: "Any") -> None:
        execute = loader.exec_module

        def execute_and_call_back(module: "Any") -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path:
                _guarded(self._call_back)
                sys.meta_path.remove(self)

        loader.exec_module = execute_and_call_back


def _guarded(function: "Callable[[], None]") -> None:
    try:
        if sys.version_info < _OLDEST_PYTHON:
            raise RuntimeError("it needs Python 3.10 or later")
        function()
    except Exception as error:
        interrupts = sys.modules.get("distobs.probe.hooks.interrupts")
        if interrupts is not None and interrupts.is_interruption(error):
            raise
        message = "distobs: warning: cannot watch this process: " + repr(error) + ". Training goes on.\n"
        os.write(2, message.encode(errors="replace"))


def _after_torch() -> None:
    from distobs.probe.session import session

    session.boot()
    session.torch_imported()
    if _ray_finder in sys.meta_path and not sys.modules["_frozen_importlib_external"].PathFinder.find_spec("ray"):
        sys.meta_path.remove(_ray_finder)


def _program() -> str:
    return "".join(getattr(sys, "argv", [])[:1])


def _after_ray() -> None:
    """Wraps the function with which `ray.init` connects. Ray's own programs, and so its workers, are left alone."""
    ray: Any = sys.modules["ray"]
    if "ray._private.worker" not in sys.modules:
        return
    if _program().startswith(tuple(os.path.join(os.path.dirname(ray.__file__), name, "") for name in _RAYS_OWN)):
        return
    import functools

    worker: Any = sys.modules["ray._private.worker"]
    connect = worker.connect

    @functools.wraps(connect)
    def connect_watched(node: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        def prepare() -> None:
            from distobs.probe.ray.driver import driver

            driver.connecting(node, kwargs["job_config"])

        if kwargs.get("mode") == worker.SCRIPT_MODE and not str(kwargs.get("namespace")).startswith("_ray_internal"):
            _guarded(prepare)
        return connect(node, *args, **kwargs)

    worker.connect = connect_watched
    builder: Any = sys.modules["ray.client_builder"].ClientBuilder
    connect_client = builder.connect

    @functools.wraps(connect_client)
    def connect_unwatched(self: "Any") -> "Any":
        def warn() -> None:
            from distobs.probe.ray.driver import warn_of_client

            warn_of_client()

        _guarded(warn)
        return connect_client(self)

    builder.connect = connect_unwatched


def _after_ray_has_shut_down() -> None:
    loaded = sys.modules.get("distobs.probe.ray.driver")
    if loaded is not None:
        _guarded(loaded.driver.at_exit)


class _RayFinder(_Finder):
    def _call_back_after(self, loader: "Any") -> None:
        import atexit

        atexit.register(_after_ray_has_shut_down)  # before Ray registers its handler, so that ours runs after that
        super()._call_back_after(loader)


_ray_finder = _RayFinder("ray", _after_ray)


def _leave_rays_starter() -> None:
    """A Ray worker belongs to its job, and not to whichever process happened to start Ray."""
    if "RAY_RAYLET_PID" in os.environ and _program().endswith("/default_worker.py"):
        os.environ.pop("_DISTOBS_RUN", None)
        if not os.environ.get("_DISTOBS_PARENT", "").endswith(":1"):  # unless that is a rank in a group
            os.environ.pop("_DISTOBS_PARENT", None)


def _may_be_a_worker() -> bool:
    """A cheap test, of which `distobs.probe.identity` has the exact form. A worker may hang before it has torch."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # The variable names the rank that this process descends from, or that it was before an exec.
        rank = os.environ.get("_DISTOBS_PARENT", "").partition("-")[0]
        return os.getsid(0) == os.getpid() and rank in ("", str(os.getpid()))
    if "RANK" in os.environ or "NODE_RANK" not in os.environ or os.environ.get("LOCAL_RANK", "0") == "0":
        return False
    try:  # as under Lightning, whose first process starts the others
        with open("/proc/" + str(os.getppid()) + "/environ", "rb") as file:
            return b"\0LOCAL_RANK=" not in b"\0" + file.read()
    except OSError:
        return False


def _boot_worker() -> None:
    """The script's folder is not on the path yet. A module there must still win over one that we have loaded."""
    before = set(sys.modules)
    from distobs.probe import identity
    from distobs.probe.session import session

    session.boot()
    folder = identity.script_folder(sys.orig_argv)
    for name in set(sys.modules) - before:
        top = name.partition(".")[0]
        own_files = [os.path.join(folder, top + ".py"), os.path.join(folder, top, "__init__.py")]
        if top != "distobs" and any(map(os.path.exists, own_files)):
            del sys.modules[name]


def _hold_container() -> None:
    loaded = sys.modules.get("distobs.probe.session")
    if loaded is not None:
        _guarded(loaded.session.hold_container)


def _start() -> None:
    if "all" in os.environ.get("DISTOBS_DISABLE", "").lower().replace(",", " ").split():
        return
    _leave_rays_starter()
    sys.meta_path[:0] = [_Finder("torch", _after_torch), _ray_finder]
    has_a_keeper = "_DISTOBS_RUN" in os.environ or "RAY_RAYLET_PID" in os.environ  # which outlives this process
    if os.environ.get("DISTOBS_TERMINATION_LOG") and not has_a_keeper:
        import atexit

        atexit.register(_hold_container)  # first, so that it runs last and holds up none of the script's handlers
    if "torch" in sys.modules:
        _guarded(_after_torch)
    elif sys.version_info >= _OLDEST_PYTHON and _may_be_a_worker():
        _guarded(_boot_worker)


def _hand_over() -> None:
    """Run the sitecustomize that this one hides. If there is none, `site` takes the ImportError as it always does."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except BaseException:
        sys.modules["sitecustomize"] = own  # the import system removes it
        raise


try:
    _hand_over()
finally:
    _start()
