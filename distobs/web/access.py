"""Who may do what. Every route is declared with one of these levels."""

from __future__ import annotations

import enum
import hmac
import ipaddress
import os
import socket
import struct
from typing import Literal
from urllib.parse import urlsplit

from aiohttp import web

from distobs.web.context import CONTEXT, ServerContext

_DENIED = """distobs: this page needs a token.

On the job's own machine, as the job's user, open it at localhost, or forward the port
(ssh -L, kubectl port-forward). From elsewhere, add ?token=TOKEN to the address once, or send the
header `Authorization: Bearer TOKEN`. The token is DISTOBS_TOKEN, or else the content of the file
that distobs named when the job started.
"""
_DENIED_EVERYWHERE = """distobs: this page needs a token.

With DISTOBS_AUTH=token that holds on the job's own machine too. Add ?token=TOKEN to the address
once, or send the header `Authorization: Bearer TOKEN`. The token is DISTOBS_TOKEN, or else the
content of the file that distobs named when the job started.
"""
_NO_CONTROL = """distobs: changing a job needs the control token, even on its own machine.

Send the header `Authorization: Bearer TOKEN`. The token is DISTOBS_TOKEN, or else the content of the
file that distobs named when the job started. The `distobs` command finds it on rank 0's node.
"""


class Level(enum.Enum):
    PROBE = "anyone"
    METRICS = "anyone, unless AUTH=token"
    READ = "the job's user on its machine, or any token; anyone if AUTH=none"
    CALL = "as READ, but never on behalf of another site"
    PROFILE = "the job's user on its machine, or the control token"
    CONTROL = "the control token, and never on behalf of another site"
    LINK = "any token"


class TokenMissing(web.HTTPUnauthorized):
    """A refusal that a token would lift. `level` is that of the route."""

    def __init__(self, text: str, level: Level) -> None:
        super().__init__(text=text, headers={"WWW-Authenticate": 'Bearer realm="distobs"'})
        self.level = level


class TokenOnlyReads(web.HTTPForbidden):
    """A refusal that the control token would lift."""


def check(request: web.Request, level: Level) -> None:
    """Raises the refusal, or the redirect that turns a token in a link into a cookie."""
    context = request.app[CONTEXT]
    auth = context.settings.auth
    if level is Level.PROBE or (level is Level.METRICS and auth != "token") or _is_private_socket(request):
        return
    if level in (Level.CALL, Level.PROFILE, Level.CONTROL, Level.LINK) and _is_from_another_site(request):
        raise web.HTTPForbidden(text="distobs: another site cannot ask for this; open the address yourself.\n")
    read = _offers(request, context.read_token)
    if request.method != "POST" and wants_page(request) and _is_any_token(_typed(request), context):
        raise _exchange_for_cookie(request)
    if may_control(request) or (read and level not in (Level.PROFILE, Level.CONTROL)):
        return
    if auth == "none" and level in (Level.READ, Level.CALL):
        return
    needs_token = auth == "token" or level in (Level.LINK, Level.CONTROL)
    if not needs_token and is_owner(request):
        return
    if read:
        raise TokenOnlyReads(text="distobs: this needs the control token; the one given only allows reading.\n")
    denied = _DENIED_EVERYWHERE if auth == "token" else _DENIED
    text = _NO_CONTROL if level is Level.CONTROL else denied
    if token_trouble(request):
        text = text.replace("\n\n", "\n\nThe token that was sent was rejected.\n\n", 1)
    raise TokenMissing(text, level)


def allows(request: web.Request, level: Level) -> bool:
    try:
        check(request, level)
    except web.HTTPException:
        return False
    return True


def may_control(request: web.Request) -> bool:
    return _offers(request, request.app[CONTEXT].control_token)


def wants_page(request: web.Request) -> bool:
    """A browser that goes to an address says so. curl, libraries and a page's own `fetch` take anything."""
    return "text/html" in request.headers.get("Accept", "")


def is_owner(request: web.Request) -> bool:
    """The job's own user or root, on the job's machine."""
    return _names_this_machine(request) and _is_own_user(request)


def token_trouble(request: web.Request) -> Literal["rejected", "reads only", "outdated"] | None:
    """What is wrong with the request's token, if it has one that is not the control token."""
    context = request.app[CONTEXT]
    if may_control(request):
        return None
    if _typed(request) and not _is_any_token(_typed(request), context):
        return "rejected"
    if _offers(request, context.read_token):
        return "reads only"
    if _bearer(request):
        return "rejected"
    return "outdated" if request.cookies.get(_cookie_name(request)) else None


def _typed(request: web.Request) -> str:
    """A token that is copied from a terminal often brings a space with it."""
    return request.query.get("token", "").strip()


def _offers(request: web.Request, token: str) -> bool:
    offered = [_typed(request), request.cookies.get(_cookie_name(request)), _bearer(request)]
    return any(_matches(each, token) for each in offered)


def _matches(offered: str | None, token: str) -> bool:
    return bool(offered and token) and hmac.compare_digest((offered or "").encode(errors="replace"), token.encode())


def _is_any_token(offered: str | None, context: ServerContext) -> bool:
    return _matches(offered, context.control_token) or _matches(offered, context.read_token)


def _bearer(request: web.Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _cookie_name(request: web.Request) -> str:
    """Cookies do not tell ports apart, and a machine may run several jobs."""
    return f"distobs_{request.app[CONTEXT].node_name}"


def _exchange_for_cookie(request: web.Request) -> web.HTTPException:
    rest = request.rel_url.without_query_params("token")
    redirect = web.HTTPSeeOther(f"./{rest.raw_name}?{rest.raw_query_string}".removesuffix("?"))
    redirect.set_cookie(_cookie_name(request), _typed(request), httponly=True, samesite="Lax", secure=request.secure)
    return redirect


def _is_from_another_site(request: web.Request) -> bool:
    if request.headers.get("Sec-Fetch-Site") == "same-origin":
        return False  # no page can set this header, and it stays true behind a proxy that rewrites Host
    origin = request.headers.get("Origin")
    foreign = origin is not None and origin.partition("://")[2] != request.headers.get("Host")
    return foreign or request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")


def _is_private_socket(request: web.Request) -> bool:
    connection = request.get_extra_info("socket")
    return connection is not None and connection.family == socket.AF_UNIX


def _names_this_machine(request: web.Request) -> bool:
    """A page on another site could have its own name resolve to this machine."""
    try:
        host = urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
        return host in ("localhost", socket.gethostname().lower()) or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _is_own_user(request: web.Request) -> bool:
    """The kernel lists who owns the client's end of a connection that does not leave the machine."""
    peer = request.get_extra_info("peername")
    own = request.get_extra_info("sockname")
    if not peer or not own:
        return False
    source = _plain(peer[0])
    target = _plain(own[0])
    if not source.is_loopback and source != target:
        return False
    forms = [(source, target)]
    if source.version == 4:
        forms.append((ipaddress.ip_address(f"::ffff:{source}"), ipaddress.ip_address(f"::ffff:{target}")))
    for near, far in forms:
        wanted = f" {_kernel_form(near.packed, peer[1])} {_kernel_form(far.packed, own[1])} 01 "
        try:
            with open("/proc/net/tcp6" if near.version == 6 else "/proc/net/tcp") as table:
                if row := next((row for row in table if wanted in row), None):
                    return int(row.split()[7]) in (os.geteuid(), 0) and row.split()[9] != "0"
        except OSError:
            continue
    return False


def _plain(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _kernel_form(packed: bytes, port: int) -> str:
    return "".join(f"{word:08X}" for word in struct.unpack(f"={len(packed) // 4}I", packed)) + f":{port:04X}"
