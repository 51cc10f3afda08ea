"""Calls a rank's handler by the name that torch gives it."""

from __future__ import annotations

from urllib.parse import parse_qs

from distobs.agent import recorders, stacks
from distobs.agent.handler_client import names_another_backend
from distobs.agent.rank.rank import Rank
from distobs.host.py_spy import Spy, SpyError
from distobs.model.frames.stacks import as_traceback
from distobs.model.masking import secrets
from distobs.protocol.wire import Answer


async def call(rank: Rank, spy: Spy, name: str, query: str, timeout: float, body: bytes) -> Answer:
    """Some of torch's handlers are answered in a way that is safer, or works on a frozen rank or an older torch."""
    if name == "dump_traceback":
        found = await stacks.take(rank, spy, timeout)
        failure = Answer.failure("dead" if rank.gone else "error", found.error)
        return failure if found.error else Answer(200, as_traceback(found).encode())
    if name == "pyspy_dump" and not rank.gone:
        asked = {option for option, values in parse_qs(query).items() if values[0] not in ("0", "false")}
        # py-spy must pause a process to unwind its native frames.
        options = ["--native" if "native" in asked else "--nonblocking"]
        if "subprocesses" in asked:
            options.append("--subprocesses")
        try:
            text = await spy.dump(rank.process.pid, options, timeout)
        except SpyError as error:
            if "native" in asked and rank.process.state() == "T":
                return Answer.failure(
                    "error", "the rank's process is stopped, so ask for its stack without native frames"
                )
            return Answer.failure("error", str(error))
        lines = [_masked_heading(line, rank) if line.startswith("Process ") else line for line in text.split("\n")]
        return Answer(200, secrets.mask_text("\n".join(lines)).encode())  # a shell's command may have many lines
    # An older torch would ignore the argument, and pass gloo's operations off as that back end's.
    if names_another_backend(name, query) and (reason := rank.lacks(name) or rank.lacks("backend")):
        return Answer.failure("absent", reason)
    if name == "fr_trace_json" and not names_another_backend(name, query) and not rank.lacks(name):
        return await recorders.hooked_or_gloos(rank, "gloo", timeout)
    if name == "dump_nccl_trace_json":
        return await recorders.of_nccl(rank, query, timeout)
    if name == "dump_nccl_trace_pickle":
        return await recorders.with_events(rank, name, query, timeout)
    answer = await rank.call("distobs_profile" if name == "torch_profile" else name, query, timeout, body)
    if name == "fr_dump_file" and b"no process group has registered" in answer.body:
        return Answer.failure("absent", "no group has registered with that recorder, as gloo's do only from torch 2.16")
    return answer


def _masked_heading(line: str, rank: Rank) -> str:
    return " ".join(secrets.mask_command(line.split(" "), rank.secrets))
