"""SGLang's lines on standard output, and its two functions that describe a tensor."""

from __future__ import annotations

from typing import Any, TextIO

import torch

from distobs.dumper.storage.shards import local_part
from distobs.model.text import printable
from distobs.probe.hooks import interrupts

LABELS = {
    "value": "Dumper.Value", "grad": "Dumper.Grad", "param": "Dumper.ParamValue", "param_grad": "Dumper.ParamGrad",
}  # fmt: skip
MAX_SAMPLE_LENGTH = 20_000


def prefix(older: bool, rank: int, at: float, kind: str) -> str:
    return f"[{LABELS[kind]}] [{rank}, {at}]" if older else f"[Dumper, rank={rank}, t={at}] [{LABELS[kind]}]"


def step_line(older: bool, rank: int, at: float, step: int) -> str:
    return f"[Dumper] [{at}] on_forward_pass_start id={step}" if older else f"[Dumper, rank={rank}, t={at}] step={step}"


def say(stream: TextIO | None, line: str) -> None:
    with interrupts.suppress(OSError, ValueError):  # closed, or a broken pipe
        if stream is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()


def sample(value: object) -> str:
    try:
        return str(get_truncated_value(value))[:MAX_SAMPLE_LENGTH]
    except Exception as error:
        interrupts.pass_on(error)
        return f"<cannot be shown: {type(error).__name__}>"


def get_truncated_value(value: Any) -> Any:
    """A tensor of 200 elements or more with each dimension above 50 cut to 5; anything else as it is."""
    if isinstance(value, tuple):
        return [get_truncated_value(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    value = local_part(value)
    if value.numel() < 200:
        return value
    return value[tuple(slice(5 if length > 50 else None) for length in value.shape)]


def get_tensor_info(x: object) -> str:
    """One line about a tensor, or about a DTensor's local part. It reads the values, so it waits for the device."""
    if not isinstance(x, torch.Tensor):
        return f"type={type(x)} value={x}"
    values = local_part(x).detach().flatten()
    numbers = values.abs() if values.is_complex() else values.float()
    low, high, mean = (numbers.min(), numbers.max(), numbers.mean()) if numbers.numel() else (None, None, None)
    with torch._tensor_str.printoptions(precision=10):
        ends = f"x_sample_head={values[:5]} x_sample_tail={values[-5:]}"
    return (
        f"type={type(x)} shape={x.shape} dtype={x.dtype} device={x.device} stride={x.stride()} "
        f"req_grad={x.requires_grad} min={low} max={high} mean={mean} {ends}"
    )
