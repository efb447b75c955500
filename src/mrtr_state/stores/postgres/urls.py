"""A PostgreSQL URL, read into libpq's settings and our one option."""

import re
from typing import Any, NamedTuple

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..url_parts import faulty_part, split

_ERRORS = (psycopg.Error, ValueError)
_DEFAULTS = {"connect_timeout": 3, "tcp_user_timeout": 5000, "application_name": "mrtr-state"}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
# These tune another client's own pool, or label a host's pooler. They change neither the server nor the security.
_OF_OTHER_CLIENTS = (
    "connection_limit",
    "pgbouncer",
    "pool_mode",
    "pool_timeout",
    "prepared_statement_cache_size",
    "socket_timeout",
    "statement_cache_size",
    "supa",
    "workaround",
)


class Target(NamedTuple):
    settings: dict[str, Any]
    detect_rollback: bool


def parse(url: str) -> Target:
    try:
        return _read(url.strip())
    except _ERRORS:  # libpq's own text can repeat the password.
        raise ValueError(
            f"The PostgreSQL URL cannot be used because of {faulty_part(url.strip(), _read, _ERRORS)}. "
            "It must read postgresql://[user:password@]host[:port][,host[:port]][/database][?option=value]. "
            "Percent-encode the password and the values. The options are libpq's, and detect_rollback."
        ) from None


def _read(url: str) -> Target:
    parts = split(url)
    if not re.fullmatch(r"postgres(ql)?(\+\w+)?", parts.scheme.lower()) or parts.has_stray_at_sign:
        raise ValueError
    for_libpq, detect_rollback = [], True
    for option in parts.options:
        name, _, value = option.partition("=")
        if name == "detect_rollback":
            detect_rollback = msgspec.convert(value, bool, strict=False)
        elif name == "ssl" and value in _SSL_MODES:  # as asyncpg spells it
            for_libpq.append(f"sslmode={value}")
        elif name not in _OF_OTHER_CLIENTS and option != "schema=public":
            for_libpq.append(option)
    given: dict[str, Any] = conninfo_to_dict(f"postgresql://{parts.address}?{'&'.join(for_libpq)}")
    _check(given)
    # Of several hosts, one that is fenced by default_transaction_read_only is passed over too.
    wanted = "read-write" if "," in given.get("host", "") else "primary"
    # In some encodings, such as SQL_ASCII, psycopg would return text as bytes.
    return Target(_DEFAULTS | given | {"target_session_attrs": wanted, "client_encoding": "utf8"}, detect_rollback)


def _check(given: dict[str, Any]) -> None:
    """libpq would find these only when it connects."""
    if given.get("port", "").strip(",0123456789"):
        raise ValueError
    if re.fullmatch(r"[\w.-]+:\d+", given.get("host", "")):  # as SQLAlchemy lists hosts
        raise ValueError
    if given.get("sslmode", "prefer") not in _SSL_MODES:
        raise ValueError
