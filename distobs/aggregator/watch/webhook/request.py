"""One try at a post, and what its failure means. The URL is a secret, so no exception's own text is passed on."""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import aiohttp

from distobs.aggregator.watch.webhook.message import one_line, shortened
from distobs.config import Settings
from distobs.export.retry_after import retry_after
from distobs.model.masking.secrets import mask_text

TIMEOUT_SECONDS = 5.0
MAX_PAUSE_SECONDS = 3600.0
MAX_READ_BYTES = 8192
MAX_SHOWN_BYTES = 300
_LEAST_SECRET_LENGTH = 8  # of a piece of a URL; shorter ones are words such as `api`


class Failure(NamedTuple):
    what: str
    may_pass: bool  # whether the same post may succeed later
    reply: str = ""
    pause: float = 0.0  # the seconds that the service has asked for

    def __str__(self) -> str:
        return f"{self.what}: {self.reply}" if self.reply else self.what


async def post(url: str, body: bytes, settings: Settings) -> Failure | None:
    headers = {"Content-Type": "application/json"}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as client,
            client.post(url, data=body, headers=headers, allow_redirects=False, proxy=settings.webhook_proxy) as reply,
        ):
            if reply.status < 300:
                return None
            said = mask_text(await _beginning(reply), _secrets(settings))
            shown = shortened(one_line(" ".join(said.split())), MAX_SHOWN_BYTES)
            pause = min(retry_after(reply.headers.get("Retry-After", "")), MAX_PAUSE_SECONDS)
            return Failure(f"HTTP {reply.status}", _may_pass(reply.status), shown, pause)
    except aiohttp.ClientHttpProxyError as error:
        return Failure(f"HTTP {error.status} from the proxy", _may_pass(error.status))
    except aiohttp.ClientConnectorCertificateError:
        return Failure("its certificate is not trusted", may_pass=False)
    except aiohttp.ClientConnectorError as error:
        return Failure(_why_unreachable(error, settings), may_pass=True)
    except asyncio.TimeoutError:
        return Failure(f"no answer within {TIMEOUT_SECONDS:g} s", may_pass=True)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return Failure(type(error).__name__, may_pass=not isinstance(error, ValueError))


def _may_pass(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


def _why_unreachable(error: aiohttp.ClientConnectorError, settings: Settings) -> str:
    whom = "the proxy" if settings.webhook_proxy else "its host"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"the name of {whom} is not known"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    return f"{whom} cannot be reached" + (f", {os.strerror(error.errno).lower()}" if error.errno else "")


async def _beginning(reply: aiohttp.ClientResponse) -> str:
    """The status counts even if the body never comes."""
    body = b""
    with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
        while len(body) < MAX_READ_BYTES and (more := await reply.content.read(MAX_READ_BYTES - len(body))):
            body += more
    if not reply.content.at_eof():
        body = body.rpartition(b" ")[0]  # half a secret would not be recognized
    return body.decode(errors="replace")


def _secrets(settings: Settings) -> list[str]:
    """An error page may quote the request, whole or in pieces, and decoded or not."""
    url = urlsplit(settings.webhook or "")
    pieces = [*url.path.split("/"), *(pair.partition("=")[2] for pair in url.query.split("&"))]
    found = [piece for piece in pieces if len(piece) >= _LEAST_SECRET_LENGTH]
    found += [url.path.rstrip("/"), url.query, url.password or "", settings.webhook_key or ""]
    found.append(urlsplit(settings.webhook_proxy or "").password or "")
    return [form for secret in found if secret for form in (secret, unquote(secret))]
