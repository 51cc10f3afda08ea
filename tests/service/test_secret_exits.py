"""One real job that is careless with secrets, stands still among many threads, and then fails."""

import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.jobs import torchrun
from support.leaks import FORMS
from support.servers.otlp import Sink

SECRET = "Zq7xK2mV9pLw4Rt8"
# The first line of an exception goes everywhere. None of these values is known from a variable or a flag.
FIRST_LINE = (
    f"KeyError: 'loss', password: {SECRET} 'Authorization': 'Token {SECRET}', wandb_key=\"{SECRET}\" aws_secret_access_key = {SECRET} "
    f"a=b;AccountKey={SECRET};c=d db://me:a/{SECRET}@host bash -c 'train --wandb_key {SECRET}' tokenizer=gpt2"
)
SCRIPT = f"""
    import json, threading, distobs
    rank = toy.join()
    model, optimizer = toy.ddp()
    never = threading.Event()
    for _ in range(140):
        threading.Thread(target=never.wait, daemon=True, name="db://me:{SECRET}@host").start()
    for step, batch in enumerate(toy.batches(20)):
        with distobs.span("upload to db://me:{SECRET}@host"):
            toy.train_step(model, optimizer, batch)
        if step == 10 and rank == 1:
            reached("stuck")
            gate("fail") or dict(wandb_key="{SECRET}")
            first, *causes = json.load(open("../messages.json"))
            raise ValueError(first + " " + os.environ["HF_TOKEN"]) from RuntimeError(causes[0])
"""
PAGES = ["/", "/ranks/1", "/stacks", "/pyspy_dump", "/collectives", "/timeline", "/api/v1/stacks", "/api/v1/diagnosis"]


@pytest.fixture
def webhook():
    posts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", posts
        server.shutdown()


def test_the_line_is_found_among_many_threads_and_no_secret_leaves_by_any_way(launch, webhook, tmp_path):
    forms = [form.format(SECRET) for form in FORMS]
    (tmp_path / "messages.json").write_text(json.dumps(["\n".join([FIRST_LINE, *forms[:35]]), forms[1]]))
    command = [*torchrun(2), "--setup", f"bash -c 'true\nlogin --wandb_key {SECRET}0'"]
    variables = {f"FORM_{number}": form for number, form in enumerate(forms)}
    variables |= {"HF_TOKEN": f"{SECRET}1", "DISTOBS_WEBHOOK": webhook[0], "DISTOBS_LOG": str(tmp_path / "agent.log")}
    with Sink() as sink:
        variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": sink.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
        job = launch(SCRIPT, command, **variables)
        pid = job.reached("stuck")[0]["pid"]
        stuck_line = 'gate("fail") or dict(wandb_key="***")'
        job.until(lambda: stuck_line in [place["text"] for place in job.finding("rank_stuck")["where"]], "the line")
        exits = {path: job.get(path).text for path in PAGES}
        exits["stacks"] = job.cli("stacks").stdout
        exits["stacks --pid"] = job.cli("stacks", "--pid", pid).stdout
        for way in ("stacks", "stacks --pid"):
            assert stuck_line in exits[way]
        assert "or dict(wandb_key=" in exits["/stacks"]
        job.open_gate("fail")
        assert job.wait() != 0
        job.until(lambda: not job.agents())
        exits |= {signal: str(requests) for signal, requests in sink.requests.items()}

    exits |= {"webhook": "".join(webhook[1]), "log": (tmp_path / "agent.log").read_text()}
    for path in job.folder.glob("out/*/*.zip"):
        with zipfile.ZipFile(path) as archive:
            exits["bundle"] = exits.get("bundle", "") + "".join(archive.read(n).decode() for n in archive.namelist())
        exits["doctor"] = job.cli("doctor", path, "--html", tmp_path / "page.html").stdout
        exits["page"] = (tmp_path / "page.html").read_text()
    assert [way for way, text in exits.items() if SECRET in text] == []
    assert "upload" in exits["traces"]
    for way in ("webhook", "logs", "log", "bundle", "doctor", "page"):
        assert "AccountKey=***;c=d" in exits[way], way
        assert "tokenizer=gpt2" in exits[way], way
