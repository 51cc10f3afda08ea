"""Starts the demo's ranks on loopback. Unlike torchrun, it adds no traceback of its own when one of them fails."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time

POLL_SECONDS = 0.1
_TRAINED = (
    "distobs: training is over, and the pages stay up; Report says where the time went. Press Enter for the summary."
)


def main(ranks: int, script: str, seconds: str, fault: str, demo_pid: int) -> int:
    """With the id of `distobs demo`, it stays until Enter or Ctrl-C. The agent, and so the pages, stay as long."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Bound but not listening: the kernel gives the port to nobody else, and rank 0's store can still listen on it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        try:
            status = _run(ranks, reserved.getsockname()[1], [sys.executable, script, seconds, fault], demo_pid)
        except KeyboardInterrupt:
            return 1
    if demo_pid:
        with contextlib.suppress(KeyboardInterrupt):
            if status == 0:
                print(_TRAINED, file=sys.stderr)
            _is_entered(None)
    return status


def _run(ranks: int, port: int, command: list[str], demo_pid: int) -> int:
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    workers = [
        subprocess.Popen(command, env=os.environ | shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        for rank in range(ranks)
    ]
    try:
        while True:
            codes = {worker.poll() for worker in workers}
            if codes - {None, 0}:
                return 1
            if None not in codes:
                return 0
            if demo_pid and _is_entered(0):
                # It passes the signal back, having noted that the job was cancelled and has not failed.
                os.kill(demo_pid, signal.SIGTERM)
                demo_pid = 0
            time.sleep(POLL_SECONDS)
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()


def _is_entered(seconds: float | None) -> bool:
    """The end of the input counts too. The line is read, so that the shell does not get it."""
    if not select.select([sys.stdin], [], [], seconds)[0]:
        return False
    with contextlib.suppress(OSError):
        os.read(sys.stdin.fileno(), 4096)
    return True


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4], int(sys.argv[5])))
