"""A message as each service takes it. The user's text goes only where the service reads no markup and no mention."""

from __future__ import annotations

import re
import secrets
import socket
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from distobs.aggregator.watch.webhook.message import Message, one_line, shortened
from distobs.config import Settings, webhook_format
from distobs.model.findings import CRITICAL, Finding

Document = dict[str, Any]
TEXT_BYTES = 3000  # of one post's text: what Slack allows a block, and far below Teams' 28 kB
DISCORD_CHARACTERS = 2000
PAGERDUTY_SUMMARY_CHARACTERS = 1024
PAGERDUTY_FIELD_CHARACTERS = 255
MAX_LINK_CHARACTERS = 600
LINK_TITLE = "Open the job's pages"
_BREAK = "\u200b"  # a space without width, which keeps a service from recognizing the markup that it stands in
_SUPPRESS_EMBEDS = 1 << 2


class Format:
    """distobs's own JSON. The other formats say how they differ. Used on the event loop."""

    def address(self, url: str) -> str:
        return url

    def write(self, message: Message) -> Document | None:
        """None if this format has nothing to say about it."""
        return _own_json(message)

    def resolve_all_but(self, standing: Iterable[Finding]) -> list[Document]:
        """What closes the alerts of the other findings, where a service keeps alerts open."""
        return []


class Slack(Format):
    """Block Kit's rich text, whose `text` elements are shown as they are."""

    def write(self, message: Message) -> Document:
        parts = message.parts(TEXT_BYTES)
        elements = [_slack_text("section", parts.headline, style={"bold": True})]
        if details := "\n".join(filter(None, (parts.code, parts.evidence))):
            elements.append(_slack_text("preformatted", details))
        elements += [_slack_text("section", text) for text in (parts.advice, parts.saved) if text]
        if link := _link(message):
            elements.append(
                {"type": "rich_text_section", "elements": [{"type": "link", "url": link, "text": LINK_TITLE}]}
            )
        return {
            "text": _escaped_for_chat(parts.headline),  # for notifications
            "mrkdwn": False,
            "parse": "none",
            "unfurl_links": False,
            "unfurl_media": False,
            "blocks": [{"type": "rich_text", "elements": elements}],
        }


class Discord(Format):
    """A code block, in which Discord makes no markup, link or mention."""

    def address(self, url: str) -> str:
        """Without `wait`, Discord does not report a message that it has failed to save."""
        parts = urlsplit(url)
        query = urlencode(dict(parse_qsl(parts.query)) | {"wait": "true"})
        return parts._replace(path=parts.path.rstrip("/").removesuffix("/slack"), query=query).geturl()

    def write(self, message: Message) -> Document:
        link = _link(message)
        opening = "```\n"
        closing = f"\n```\n<{link}>" if link else "\n```"
        room = DISCORD_CHARACTERS - len(opening) - len(closing) - 10  # for the breaks between the parts
        parts = message.parts(room, lambda text: re.sub("`(?=`)", f"`{_BREAK}", text))
        return {
            "content": opening + "\n\n".join(filter(None, parts)) + closing,
            "allowed_mentions": {"parse": []},
            "flags": _SUPPRESS_EMBEDS,
        }


class Teams(Format):
    """An Adaptive Card for Workflows. A TextBlock would read Markdown; a TextRun reads only `{{DATE(...)}}`."""

    def write(self, message: Message) -> Document:
        parts = message.parts(TEXT_BYTES, lambda text: re.sub(r"\{(?=\{)|<(?=/?at\b)", rf"\g<0>{_BREAK}", text))
        colour = "Attention" if message.finding.severity == CRITICAL else "Warning"
        body = [_teams_text(parts.headline, weight="Bolder", color="Good" if message.cleared else colour)]
        body += [_teams_text(line, fontType="Monospace") for line in (parts.code, *parts.evidence.split("\n")) if line]
        body += [_teams_text(text) for text in (parts.advice, parts.saved) if text]
        link = _link(message)
        card = {
            "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
            "type": "AdaptiveCard",
            "version": "1.2",
            "msteams": {"width": "Full"},
            "body": body,
            "actions": [{"type": "Action.OpenUrl", "title": LINK_TITLE, "url": link}] if link else [],
        }
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
        return {"type": "message", "attachments": [attachment]}


class AnyWorkflow(Teams):
    """Teams' workflows have the same addresses as any Logic App or flow, which may read distobs's own JSON."""

    def write(self, message: Message) -> Document:
        return _own_json(message) | super().write(message)


class _Alert(NamedTuple):
    """With the severity, since PagerDuty tells nobody of a further event for an alert that is open."""

    kind: str
    ranks: tuple[int, ...]
    severity: str

    @classmethod
    def of(cls, finding: Finding) -> _Alert:
        return cls(finding.kind, tuple(finding.ranks), finding.severity)


class PagerDuty(Format):
    """The Events API v2. Owns the keys of the alerts that it has opened."""

    def __init__(self, routing_key: str | None) -> None:
        self._routing_key = routing_key
        self._open: dict[_Alert, str] = {}

    def write(self, message: Message) -> Document | None:
        if message.cleared:
            return None  # see `resolve_all_but`, which also knows of findings that only gave way to others
        finding = message.finding
        parts = message.parts(TEXT_BYTES, _without_links)
        details = {"code": parts.code, "evidence": parts.evidence, "advice": parts.advice, "bundle": parts.saved}
        source = finding.hosts[0] if len(finding.hosts) == 1 else socket.gethostname()
        link = _link(message)
        # Not made of the run's id: two teams' `train` must not resolve each other's alerts.
        key = self._open.setdefault(_Alert.of(finding), f"distobs-{secrets.token_hex(16)}")
        return {
            "routing_key": self._routing_key,
            "event_action": "trigger",
            "dedup_key": key,
            "payload": {
                "summary": shortened(parts.headline, PAGERDUTY_SUMMARY_CHARACTERS),
                "severity": finding.severity,
                "source": shortened(one_line(source), PAGERDUTY_FIELD_CHARACTERS),
                "group": shortened(_without_links(one_line(message.run_id)), PAGERDUTY_FIELD_CHARACTERS),
                "class": finding.kind,
                "custom_details": {name: text for name, text in details.items() if text},
            },
            "client": "distobs",
            "links": [{"href": link, "text": LINK_TITLE}] if link else [],
        }

    def resolve_all_but(self, standing: Iterable[Finding]) -> list[Document]:
        kept = {_Alert.of(finding) for finding in standing}
        # A critical finding that has eased to a warning is not posted again, so its alert stands for it.
        kept |= {alert._replace(severity=CRITICAL) for alert in kept}
        keys = [self._open.pop(alert) for alert in list(self._open) if alert not in kept]
        return [{"routing_key": self._routing_key, "event_action": "resolve", "dedup_key": key} for key in keys]


def format_for(settings: Settings) -> Format:
    name = webhook_format(settings)
    if name == "pagerduty":
        return PagerDuty(settings.webhook_key)
    if name == "teams" and settings.webhook_format == "auto":
        return AnyWorkflow()
    return {"json": Format, "slack": Slack, "discord": Discord, "teams": Teams}[name]()


def _own_json(message: Message) -> Document:
    parts = message.parts(TEXT_BYTES)
    text = "\n".join(filter(None, (parts.headline, parts.code, parts.advice, _link(message))))
    return {
        "event": "cleared" if message.cleared else "found",
        "run_id": message.run_id,
        "text": _escaped_for_chat(text),
        "finding": message.finding,
        "incident": message.incident,
        "url": message.url,
    }


def _link(message: Message) -> str | None:
    link = quote(message.url or "", safe=":/[]%")
    return link if 0 < len(link) <= MAX_LINK_CHARACTERS else None


def _escaped_for_chat(text: str) -> str:
    """For the `text` of Slack and of the services that imitate it, some of which notify at a bare `@here`."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"(?<!\w)@(?=\w)", f"@{_BREAK}", text)


def _without_links(text: str) -> str:
    return text.replace("://", f":{_BREAK}//")


def _slack_text(kind: str, text: str, **more: object) -> Document:
    return {"type": f"rich_text_{kind}", "elements": [{"type": "text", "text": text, **more}]}


def _teams_text(text: str, **style: str) -> Document:
    return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, **style}]}
