"""The parts of a store's URL, and which of them is wrong, in words that cannot repeat a password."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# As libpq divides it. urlsplit would end a password at a "?" or "#", and reject a list of IPv6 hosts.
_URL = re.compile(r"(?:(.*?)://)?([^@/]*@)?([^/?]*)([^?]*)\??(.*)", re.DOTALL)


class Parts(NamedTuple):
    scheme: str
    credentials: str
    hosts: str
    path: str
    options: list[str]

    @property
    def address(self) -> str:
        return self.credentials + self.hosts + self.path

    @property
    def has_stray_at_sign(self) -> bool:
        """Whether a password that is not percent-encoded seems to run on into the host or the path."""
        return "@" in self.hosts + self.path


def split(url: str) -> Parts:
    match = _URL.fullmatch(url)
    assert match
    scheme, credentials, hosts, path, query = match.groups("")
    return Parts(scheme, credentials, hosts, path, [option for option in query.split("&") if option])


def faulty_part(url: str, read: Callable[[str], object], errors: tuple[type[Exception], ...]) -> str:
    """The first part with which `read` fails."""
    parts = split(url)
    if parts.has_stray_at_sign:
        return 'its password, or an "@" after it'
    for name, so_far in _growing(parts):
        try:
            read(so_far)
        except errors:
            return name
    return "its form"


def _growing(parts: Parts) -> Iterator[tuple[str, str]]:
    yield "its scheme", f"{parts.scheme}://localhost"
    yield "its host or port", f"{parts.scheme}://{parts.hosts}"
    yield "its user or password", f"{parts.scheme}://{parts.credentials}{parts.hosts}"
    yield "its database", f"{parts.scheme}://{parts.address}"
    for index in range(len(parts.options)):
        query = "&".join(parts.options[: index + 1])
        yield _name_of_option(parts.options, index), f"{parts.scheme}://{parts.address}?{query}"


def _name_of_option(options: list[str], index: int) -> str:
    """What looks like an option may be a piece of a password with a "?" or an "&" in it."""
    name = options[index].partition("=")[0]
    follows_a_password = "password=" in "&".join(options[:index]).lower()
    precedes_an_at_sign = "@" in "&".join(options[index:])
    if follows_a_password or precedes_an_at_sign or not name.isidentifier():
        return f"its option number {index + 1}"
    return f'its option "{name}"'
