"""A program for torch.distributed.debug, with only its import changed."""

import inspect
import os
import re
import signal
import socket

import pytest
import torch.distributed.debug

import distobs.debug
from support.jobs import http, torchrun
from support.ports import free_port

PROGRAM = """
    from distobs.debug import start_debug_server, stop_debug_server
    from torch._C._distributed_c10d import _register_handler
    from torch.distributed.debug._debug_handlers import default_handlers
    from torch.distributed.debug._frontend import DebugHandler, NavLink, Route, fetch_all

    def greet(request, response):
        response.set_content(f"<{os.environ['RANK']}> {request.get_param('word')}", "text/plain")
        response.set_status(200)

    _register_handler("greet", greet)
    # torch lets go of it after the interpreter has ended, which crashes if that frees it, also without distobs.
    import ctypes
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(greet))

    class Greetings(DebugHandler):
        def routes(self):
            return [Route("/greetings", self.show), Route("/plain", self.plain)]

        def nav_links(self):
            return [NavLink("/greetings", "Greetings")]

        def templates(self):
            body = "{% for i, (a, r) in enumerate(zip(addrs, resps)) %}[{{ i }} {{ r.status_code }} {{ r.text }}]{% endfor %}"
            return {"greetings.html": '{% extends "base.html" %}{% block content %}' + body + "{% endblock %}"}

        def show(self, request):
            word = "hi" * request.get_query_arg("times", default=1, type=int)
            addrs, resps = fetch_all("greet", f"word={word}", timeout=self.fetch_timeout)
            return request.frontend.render_template("greetings.html", addrs=addrs, resps=resps)

        def plain(self, request):
            addrs, resps = fetch_all("dump_traceback", timeout=self.fetch_timeout)
            return request.frontend.render_template("raw_resp.html", title="Plain", addrs=addrs, resps=resps)

        def dump(self):
            return f"timeout {self.fetch_timeout}"

    if __name__ == "__main__":
        rank = toy.join()
        start_debug_server(
            port=int(os.environ["PORT"]),
            worker_port=int(os.environ["WORKER_PORT"]) if rank else 0,
            start_method=os.environ["METHOD"] or None,
            dump_dir="dumps",
            dump_interval=0.5,
            enabled_dumps={"stacks", "fr_trace", "greetings"},
            handlers=[*default_handlers(), Greetings()],
            fetch_timeout=7.0,
        )
        dist.barrier()
        reached("started")
        gate("stop")
        try:
            dist.barrier()
        except RuntimeError:
            reached("noticed")
        stop_debug_server()
        reached("stopped")
        gate()
"""


def start(launch, method, command=None, watched=False, **env):
    port, worker_port = free_port(), free_port()
    env |= {"PORT": str(port), "WORKER_PORT": str(worker_port), "METHOD": method, "DISTOBS_KEEP_DUMPS": "2"}
    job = launch(PROGRAM, command or torchrun(2), watched=watched, **env)
    job.port, job.worker_port, job.said = port, worker_port, job.reached("started", 2)
    job.until(lambda: "[1 200 &lt;1&gt; hihi]" in job.get("/greetings?times=2").text)
    return job


def test_the_signature_is_torchs():
    ours, theirs = (
        inspect.signature(module.start_debug_server).parameters for module in (distobs.debug, torch.distributed.debug)
    )
    assert [(p.name, p.default) for p in ours.values()] == [(p.name, p.default) for p in theirs.values()]


@pytest.mark.parametrize(("method", "watched"), [("", False), ("spawn", True)])
def test_own_handlers_dumps_and_stop(launch, method, watched):
    job = start(launch, method, watched=watched)
    assert 'href="./greetings">Greetings' in job.get("/stacks").text
    assert 'href="./tcpstore">TCPStore' in job.get("/greetings").text
    assert job.get("/plain").text.count("in gate") == 2
    assert job.get("/greetings?times=x").status_code == 400
    assert job.get("/greetings", headers={"Host": "rebound.example"}).status_code == 401
    assert http(f"http://127.0.0.1:{job.worker_port}/handler/greet?word=a", "POST").text == "<1> a"

    seen = set()
    job.until(lambda: seen.update(path.name for path in job.folder.glob("dumps/stacks_*")) or len(seen) > 3)
    job.open_gate("stop")
    job.reached("stopped", 2)

    def port_is_closed():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", job.port))

    job.until(port_is_closed)
    job.finish()
    dumps = {
        re.fullmatch(r"(\w+)_\d{8}_\d{6}\.txt", path.name)[1]: path.read_text()
        for path in sorted(job.folder.glob("dumps/*"))
    }
    assert dumps.keys() == {"stacks", "fr_trace", "greetings"}
    assert (dumps["greetings"], "gloo:barrier" in dumps["fr_trace"]) == ("timeout 7.0", True)
    assert len(list(job.folder.glob("dumps/stacks_*"))) == 2
    assert not job.warnings()


def test_the_forked_handlers_do_not_hide_rank_0s_death(launch):
    ranks = "for rank in 0 1; do RANK=$rank python train.py & done; wait"
    job = start(
        launch, "fork", ["sh", "-c", ranks], WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
    )
    os.kill(job.said[0]["pid"], signal.SIGKILL)
    job.open_gate("stop")
    job.reached("noticed")


@pytest.mark.parametrize("argument", [{"port": 70000}, {"dump_interval": 0}, {"start_method": "thread"}])
def test_a_bad_argument_is_named(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        distobs.debug.start_debug_server(**argument)
