"""The checks of `Host` and `Origin` against DNS rebinding. A replay never reaches the upstream's own."""

import functools
import ipaddress
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from .http import Message, Scope, Send, rejection

_ALLOW = b"access-control-allow-origin"


class Origins:
    def __init__(self, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if isinstance(hosts, str) or isinstance(origins, str):
            raise TypeError("allowed_hosts and allowed_origins must be lists of strings.")
        self._hosts = {_hostname(host if "//" in host else f"//{host.strip()}") for host in hosts}
        self._origins = {origin.strip().rstrip("/").lower() for origin in origins}
        if any(not host or "*" in host for host in self._hosts):
            raise ValueError("An allowed host must be one name, such as mcp.example.com.")
        if not all(_hostname(origin) and not urlsplit(origin).path and "*" not in origin for origin in self._origins):
            raise ValueError("An allowed origin must be one scheme and host, such as https://app.example.com.")

    def check(self, scope: Scope, headers: Mapping[str, str]) -> None:
        host = _hostname(f"//{headers.get('host', '')}")
        reached_locally = _is_loopback((scope.get("server") or [""])[0])
        # Rebinding needs a name, so an address is always safe. Without a list, a public listener takes any name.
        if (self._hosts or reached_locally) and not (host in self._hosts or host == "localhost" or _address(host)):
            raise rejection(421, "This Host is not allowed. The operator can add it: --allow-host, or allowed_hosts.")
        origin = headers.get("origin")
        if origin is None or origin.lower() in self._origins:
            return
        if not (_is_loopback(host) and _is_loopback(_hostname(origin))):
            text = "This Origin is not allowed. The operator can add it: --allow-origin, or allowed_origins."
            raise rejection(403, text)


def readable_from(origin: str, send: Send) -> Send:
    """Let a browser read the guard's own responses. The app's answer to the preflight has allowed the request."""

    async def allowing(message: Message) -> None:
        headers = list(message.get("headers", ()))
        if message["type"] == "http.response.start" and all(name.lower() != _ALLOW for name, _ in headers):
            message = {**message, "headers": [*headers, (_ALLOW, origin.encode("latin-1")), (b"vary", b"origin")]}
        await send(message)

    return allowing


def _hostname(url: str) -> str:
    try:
        return urlsplit(url.strip()).hostname or ""
    except ValueError:
        return ""


@functools.lru_cache(maxsize=64)
def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)
