"""Stand-ins on loopback for Slack, Discord, Teams and PagerDuty, written from their documentation.

Each refuses what its service is documented to refuse, and keeps what a person would see of the rest.
"""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

PATH = "/services/T0001/B0002/pathSecret0123456789"
ROUTING_KEY = "e5" * 16


class Shown(NamedTuple):
    text: str  # what is shown as it is
    links: list[str]
    markup: str = ""  # what the service would search for markup and mentions


class Request(NamedTuple):
    at: float
    target: str
    headers: dict[str, str]
    body: bytes


class Receiver:
    """Takes any JSON. `replies` are given first, each a status, headers and a body."""

    accepted = 200

    def __init__(self, *replies, tls=None):
        self.replies, self.requests, self.shown = list(replies), [], []
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                receiver.requests.append(Request(time.monotonic(), self.path, dict(self.headers), body))
                status, headers, text = receiver.replies.pop(0) if receiver.replies else receiver._take(body)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(text.encode())}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            def do_CONNECT(self):
                self.do_POST()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}{PATH}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _take(self, body):
        try:
            assert self.requests[-1].headers["Content-Type"] == "application/json"
            self.shown.append(self.read(json.loads(body)))
        except (AssertionError, LookupError, ValueError) as error:
            return 400, {}, f"invalid payload: {error!r}"
        return self.accepted, {}, ""

    def read(self, document):
        return Shown(document["text"], [document["url"]] if document["url"] else [])


def length(text):
    """As JavaScript counts, which is the strictest reading of a limit in characters."""
    return len(text.encode("utf-16-le")) // 2


class Slack(Receiver):
    def read(self, document):
        assert length(document["text"]) <= 40_000 and len(document["blocks"]) <= 50
        assert not re.search("[<>]|&(?!amp;|lt;|gt;)", document["text"]), "control characters"
        texts, links = [], []
        for block in document["blocks"]:
            assert block["type"] == "rich_text"
            for part in block["elements"]:
                assert part["type"] in ("rich_text_section", "rich_text_preformatted") and part["elements"]
                for element in part["elements"]:
                    assert element["type"] in ("text", "link") and 0 < length(element["text"]) <= 3000
                    texts.append(element["text"])
                    links += [element["url"]] if element["type"] == "link" else []
        return Shown("\n".join(texts), links, document["text"] if document.get("mrkdwn", True) else "")


class Discord(Receiver):
    def read(self, document):
        content = document["content"]
        assert 0 < length(content) <= 2000
        assert document["allowed_mentions"] == {"parse": []}, "everyone may be notified"
        assert document.get("flags", 0) in (0, 4, 4096, 4100)
        pieces = content.split("```")
        assert len(pieces) % 2, "a code block is left open"
        outside = "".join(pieces[::2])
        link = r"<(https?://[^\s<>]+)>"
        return Shown("".join(pieces[1::2]), re.findall(link, outside), re.sub(link, "", outside).strip())


class Teams(Receiver):
    """The real one answers 202 whatever it is sent, and its flow fails later."""

    accepted = 202

    def read(self, document):
        assert document["type"] == "message" and 2 * length(json.dumps(document, ensure_ascii=False)) <= 28_000
        (attachment,) = document["attachments"]
        assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
        card = attachment["content"]
        assert card["type"] == "AdaptiveCard" and "1.2" <= card["version"] <= "1.5"
        assert "entities" not in card.get("msteams", {}), "mentions"
        runs = [run for block in card["body"] if block["type"] == "RichTextBlock" for run in block["inlines"]]
        assert all(run["type"] == "TextRun" and run["text"] for run in runs)
        assert all(action["type"] == "Action.OpenUrl" for action in card["actions"])
        text = "\n".join(run["text"] for run in runs)
        markup = [block["text"] for block in card["body"] if block["type"] == "TextBlock"]
        markup += re.findall(r"\{\{(?:DATE|TIME)\(.*?\)\}\}|<at>", text)
        return Shown(text, [action["url"] for action in card["actions"]], "".join(markup))


class PagerDuty(Receiver):
    """`open` has the payload that opened each alert, and `paged` every such payload."""

    accepted = 202

    def __init__(self, *replies):
        super().__init__(*replies)
        self.open, self.paged = {}, []

    def read(self, document):
        assert document["routing_key"] == ROUTING_KEY and len(self.requests[-1].body) <= 512_000
        key = document["dedup_key"]
        assert 0 < length(key) <= 255 and document["event_action"] in ("trigger", "resolve")
        if document["event_action"] == "resolve":
            self.open.pop(key, None)
            return Shown("", [])
        payload = document["payload"]
        assert 0 < length(payload["summary"]) <= 1024 and payload["source"]
        assert payload["severity"] in ("critical", "error", "warning", "info")
        if key not in self.open:
            self.open[key] = payload
            self.paged.append(payload)
        text = "\n".join([payload["summary"], payload["group"], *payload["custom_details"].values()])
        return Shown(text, [link["href"] for link in document["links"]], "".join(re.findall(r"\w+://\S+", text)))


SERVICES = {"json": Receiver, "slack": Slack, "discord": Discord, "teams": Teams, "pagerduty": PagerDuty}
