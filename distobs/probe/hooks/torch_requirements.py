"""The private interfaces of torch that each source needs. A source that lacks one stays off."""

from __future__ import annotations

import sys
from typing import Any

_C10D = "distributed.distributed_c10d"
# Without these, torch.compile would trace a hook.
_HIDING = tuple(
    f"_C._dynamo.eval_frame.{name}" for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")
)
_STEPS = (
    *_HIDING,
    "_C._current_graph_task_id",
    "_C._is_torch_function_mode_enabled",
    "_C._is_tracing",
    "autograd._engine_run_backward",
    "nn.Module._call_impl",
    "nn.Module._compiled_call_impl",
    "nn.Module._wrapped_call_impl",
    "optim.Optimizer._patch_step_function",
    "optim.Optimizer.profile_hook_step",
    "utils.data.dataloader._BaseDataLoaderIter",
)
# By their paths below `torch`. What only an instance has, such as an iterator's `_dataset`, cannot be looked up
# beforehand: there the source turns off at its first use.
NEEDS: dict[str, tuple[str, ...]] = {
    "groups": (
        *_HIDING,
        f"{_C10D}._get_default_store",
        f"{_C10D}._new_process_group_helper",
        f"{_C10D}._update_default_pg",
        f"{_C10D}._world",
        "distributed.ProcessGroup._get_sequence_number_for_group",
    ),
    "steps": _STEPS,
    "collectives": (
        *_HIDING,
        "_C._DispatchOperatorHandle.redispatch_boxed",
        "_C._current_graph_task_id",
        "_C._dispatch_keyset_full_after",
        "_C._is_torch_function_mode_enabled",
        "_subclasses.FakeTensor",
        f"{_C10D}._world",
        "distributed.ProcessGroup.unbox",
        "ops._c10d_functional.wait_tensor.default._handle",
    ),
    # The steps' hooks call it.
    "numerics": (*_STEPS, "_C._DisableAutocast", "_C._autograd._profiler_enabled", "_C._len_torch_dispatch_stack"),
    "compile": (*_HIDING, "_utils_internal.log_compilation_event", "_utils_internal.signpost_event"),
    "cuda": _HIDING,
    "handlers": (
        "autograd.profiler._is_profiler_enabled",
        "autograd.profiler._prepare_profiler",
        "autograd.profiler._run_on_profiler_start",
        "autograd.profiler._run_on_profiler_stop",
    ),
    "knobs": (
        *_HIDING,
        "_guards.TracingContext.try_get",
        "_utils_internal.justknobs_check",
        "_utils_internal.justknobs_getval_int",
    ),
}
# Without one of these there is no /profile, but the other handlers work.
PROFILER_NEEDS = (
    "_C._profiler._ExperimentalConfig",
    "autograd._add_metadata_json",
    "autograd._disable_profiler",
    "autograd._enable_profiler",
    "autograd._prepare_profiler",
    "autograd._toggle_collection_dynamic",
)
_ABSENT = object()


def find(path: str, default: Any = None) -> Any:
    """For a module's top level, which must load whatever torch lacks: other sources import it too."""
    found: Any = sys.modules["torch"]
    for name in path.split("."):
        if (found := getattr(found, name, _ABSENT)) is _ABSENT:
            return default
    return found


def lacking(source: str) -> str | None:
    for path in NEEDS.get(source, ()):
        # A build without torch.distributed has no groups or collectives to miss.
        unbuilt = path.startswith(("distributed.", "ops._c10d")) and not find("distributed.is_available")()
        hides_otherwise = path in _HIDING and find("_C._dynamo.eval_frame.skip_code")  # torch 2.6
        if not unbuilt and not hides_otherwise and find(path, _ABSENT) is _ABSENT:
            return path
    return None


def explain(path: str) -> str:
    *others, last = (source for source, paths in NEEDS.items() if path in paths)
    off = f"{', '.join(others)} and {last} sources are" if others else f"{last} source is"
    return f"torch {find('__version__')} has no torch.{path}, so the {off} off"


def absent_features() -> dict[str, str]:
    """What the pages ask of torch that this release or build cannot give, with the reason for each.

    The keys are names of handlers, but for `backend` (the flight recorder's argument) and `store_keys`.
    """
    torch = f"torch {find('__version__')}"
    handlers = find("_C._distributed_c10d._get_handler_names", list)()
    absent = {}
    if "dump_nccl_trace_json" not in handlers:
        absent["dump_nccl_trace_json"] = f"this build of {torch} has no NCCL flight recorder"
    if not find("_C._distributed_c10d._dump_fr_trace_json"):
        absent["fr_trace_json"] = f"{torch} has no flight recorder for gloo (2.8 has); /collectives needs none"
    if "wait_counter_values" not in handlers:
        absent["wait_counter_values"] = f"{torch} does not give out its wait counters (2.10 does)"
    if not find("distributed.Store.list_keys"):
        absent["store_keys"] = f"the store of {torch} cannot list its keys (that of 2.10 can)"
    if "fr_dump_file" not in handlers:
        absent["fr_dump_file"] = f"{torch} cannot be told to write its flight recorder to a file (2.15 can)"
        absent["backend"] = f"{torch} has no flight recorder for each back end (2.15 has); NCCL's is at /fr_trace_nccl"
    if "c10d_health_check" not in handlers:
        absent["c10d_health_check"] = f"{torch} has no health check of its back ends (2.15 has)"
    if missing := [path for path in PROFILER_NEEDS if not find(path)]:
        absent["distobs_profile"] = f"{torch} has no torch.{missing[0]}"
    elif "profile_all_threads" not in find("_C._profiler._ExperimentalConfig.__init__.__doc__"):
        absent["distobs_profile"] = (
            f"the profiler of {torch} sees only the thread that starts it (that of 2.7 sees all)"
        )
    return absent
