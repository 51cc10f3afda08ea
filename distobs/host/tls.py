"""TLS for the agents' ports, and the trust of those that connect to them."""

from __future__ import annotations

import re
import ssl

from distobs.config import SettingError, Settings

MAX_PEM_BYTES = 1 << 20
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def server_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # never a prompt
    except OSError as error:
        reason = "they are no PEM certificate and its unencrypted key" if isinstance(error, ssl.SSLError) else None
        raise SettingError(f"DISTOBS_TLS_CERT and DISTOBS_TLS_KEY cannot be used: {reason or error.strerror}") from None
    return context


def client_context(cert: str | None, ca: str | None) -> ssl.SSLContext | None:
    """Trusts what that authority has signed, or else that one certificate. None leaves it to the system.

    Names are not checked: agents find each other at addresses that nobody knew when the certificate was made.
    """
    path = ca or cert
    if path is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        with open(path, encoding="ascii", errors="ignore") as file:
            found = _CERTIFICATE.findall(file.read(MAX_PEM_BYTES))
        # The rest of a chain are authorities that may have signed for strangers too.
        context.load_verify_locations(cadata="\n".join(found if ca else found[:1]))
    except (OSError, ValueError) as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError | ValueError) else error.strerror
        raise SettingError(f"DISTOBS_TLS_{'CA' if ca else 'CERT'} cannot be used: {reason}") from None
    return context


def check(settings: Settings) -> None:
    """Raises SettingError."""
    server_context(settings)
    client_context(settings.tls_cert, settings.tls_ca)
