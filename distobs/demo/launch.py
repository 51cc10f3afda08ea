"""Starts the demo's ranks on loopback. Unlike torchrun, it adds no traceback of its own when one of them fails."""

import os
import signal
import socket
import subprocess
import sys
import time


def main(ranks: int, script: str, seconds: str, fault: str) -> int:
    # Bound but not listening: the kernel gives the port to nobody else, and rank 0's store can still listen on it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return _run(ranks, reserved.getsockname()[1], [sys.executable, script, seconds, fault])


def _run(ranks: int, port: int, command: list[str]) -> int:
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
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
            time.sleep(0.1)
    except KeyboardInterrupt:
        return 1
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), *sys.argv[2:5]))
