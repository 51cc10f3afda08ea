"""What SGLang and Megatron know about a rank. They are asked only if the script has loaded them."""

from __future__ import annotations

import re
from sys import modules
from typing import Any

import torch

from distobs.model.dump_format import AXIS_RANKS
from distobs.probe.hooks import interrupts

CORE_FIELDS = frozenset(
    "input_ids positions position_ids seq_lens req_pool_indices rids cu_seqlens_q cu_seqlens_kv qkv_format".split()
)
_MEGATRON = "megatron.core.parallel_state"


def _axes(size: str, **stems: str) -> dict[str, str]:
    ends = {"rank": "rank", "size": size}
    return {f"{axis}_{key}": f"get_{stem}_{end}" for axis, stem in stems.items() for key, end in ends.items()}


_SGLANG = _axes(
    "world_size", tp="tensor_model_parallel", pp="pipeline_model_parallel", moe_ep="moe_expert_parallel",
    moe_tp="moe_tensor_parallel",
)  # fmt: skip
_SGLANG_NEWER = _SGLANG | _axes("world_size", moe_dp="moe_data_parallel")
_ATTENTION = _axes("size", attn_tp="attention_tp", attn_dp="attention_dp")
_ATTENTION_OLDER = {"enable_dp_attention": "is_dp_attention_enabled"} | _ATTENTION
_ATTENTION_OLDER |= _axes("size", local_attn_dp="local_attention_dp")
_ATTENTION_NEWER = {"attn_dp_enabled": "is_dp_attention_enabled"} | _ATTENTION | _axes("size", attn_cp="attention_cp")
_MEGATRON_GETTERS = _axes(
    "world_size", tp="tensor_model_parallel", pp="pipeline_model_parallel", dp="data_parallel", cp="context_parallel",
    vpp="virtual_pipeline_model_parallel", ep="expert_model_parallel", etp="expert_tensor_parallel",
    edp="expert_data_parallel", tcp="tensor_and_context_parallel", etmp="expert_tensor_and_model_parallel",
) | {
    "tp_src_rank": "get_tensor_model_parallel_src_rank", "mp_src_rank": "get_model_parallel_src_rank",
    "dp_src_rank": "get_data_parallel_src_rank",
}  # fmt: skip


def _call(module: str, function: str, *arguments: object) -> Any:
    if module in modules:
        with interrupts.suppress(Exception):
            return getattr(modules[module], function)(*arguments)
    return None


def _ask(module: str, getters: dict[str, str], failure: str) -> dict[str, Any]:
    if module not in modules:
        return {failure: True}
    found: dict[str, Any] = {}
    for key, getter in getters.items():
        try:
            value = getattr(modules[module], getter)()
            found[key] = value if value is None or type(value) is bool else int(value)
        except Exception as error:  # not initialised, or another version
            interrupts.pass_on(error)
            found[failure] = True
    return found


def parallel_meta(older: bool) -> dict[str, Any]:
    """The older layout has both dicts always; the newer, those of the frameworks that are loaded."""
    meta: dict[str, Any] = {}
    if older or "sglang.srt.distributed" in modules:
        info = _ask("sglang.srt.distributed", _SGLANG if older else _SGLANG_NEWER, "distributed_error")
        attention = _ATTENTION_OLDER if older else _ATTENTION_NEWER
        meta["sglang_parallel_info"] = info | _ask("sglang.srt.layers.dp_attention", attention, "dp_attention_error")
    if older or _MEGATRON in modules:
        info = _ask(_MEGATRON, _MEGATRON_GETTERS, "megatron_error")
        meta["megatron_parallel_info"] = info
        arguments = None if older else _call("megatron.training.global_vars", "get_args")
        if getattr(arguments, "sequence_parallel", False) and {"tp_rank", "tp_size"} <= info.keys():
            info |= {"sp_rank": info["tp_rank"], "sp_size": info["tp_size"]}
    arguments = None if older else _call("sglang.srt.server_args", "get_global_server_args")
    if path := getattr(arguments, "tokenizer_path", None):
        meta["tokenizer_path"] = str(path)
    return meta


def parallel_ranks(meta: dict[str, Any]) -> dict[str, int]:
    known = meta.get("megatron_parallel_info", {}) | meta.get("sglang_parallel_info", {})
    return {key: known[key] for key in AXIS_RANKS if key in known}


def recompute_status() -> str:
    if not _call("megatron.core.tensor_parallel.random", "is_checkpointing"):
        return "disabled"
    return "recompute" if torch.is_grad_enabled() else "original"


def layer_offset(model: Any) -> int:
    """How many layers come before this stage of a Megatron pipeline, which numbers its own from 0."""
    if (_call(_MEGATRON, "get_pipeline_model_parallel_world_size") or 1) <= 1:
        return 0
    for _ in range(10):
        model = model if hasattr(model, "config") else getattr(model, "module", model)
    config = getattr(model, "config", None)
    return _call("megatron.core.transformer.transformer_layer", "get_transformer_layer_offset", config) or 0


def renumbered(path: str, offset: int) -> str:
    return re.sub(r"(?<=layers\.)\d+", lambda number: str(int(number[0]) + offset), path) if offset else path


def parts_of(value: Any, with_batch: bool) -> dict[str, object]:
    """The fields that module hooks take from the frameworks' own containers."""
    kinds = {kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith(("sglang.", "megatron."))}
    names: tuple[str, ...] = ()
    if "PPProxyTensors" in kinds:
        return dict(value.tensors)
    if "LogitsProcessorOutput" in kinds:
        names = ("next_token_logits",)
    elif "ForwardBatch" in kinds and with_batch:
        names = ("input_ids", "seq_lens", "positions", "req_pool_indices", "rids")
    elif "PackedSeqParams" in kinds:
        names = ("cu_seqlens_q", "cu_seqlens_kv", "qkv_format")
    return {name: getattr(value, name) for name in names if getattr(value, name, None) is not None}
