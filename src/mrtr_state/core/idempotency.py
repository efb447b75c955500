"""Idempotency keys: what counts as one, and whose it is."""

from collections.abc import Collection

from .ledger.records import RecordInfo
from .policy import Policy, names_the_key
from .protocol import Call, Refused, limits, replace
from .telemetry import log
from .tokens import digest, text_digest

_CREDENTIALS = ("authorization", "cookie", "x-api-key", "api-key")


def clean_key(key: object) -> str | None:
    if isinstance(key, float) and key.is_integer():
        key = int(key)
    if type(key) is int and abs(key) < 10**limits.KEY_CHARACTERS:
        key = str(key)
    if key is None:
        return None
    if not isinstance(key, str):
        raise Refused("key_required", "The key that came is not a string.")
    key = key.strip()
    if len(key) > limits.KEY_CHARACTERS:
        raise Refused("too_large", f"An idempotency key may have {limits.KEY_CHARACTERS} characters.")
    return key or None


def flow_id(audience: str, call: Call, key: str) -> bytes:
    """No secret goes in: with one, a key rotation would forget every flow."""
    return digest(audience, call.principal, call.method, call.name, key)


def has_credentials(call: Call) -> bool:
    return any(name in call.headers for name in _CREDENTIALS)


def record_info(call: Call, policy: Policy | None = None) -> RecordInfo:
    """A resource's URI is its arguments, and a principal may be a credential. Neither is for the operator to see."""
    principal = call.principal
    if principal and any(call.headers.get(name, "").strip() == principal.strip() for name in _CREDENTIALS):
        principal = f"sha256:{text_digest(principal).hex()}"
    name = call.method if call.method in ("resources/read", "once") else call.name
    return RecordInfo(_short(name), principal and _short(principal), label=_label(call, policy) if policy else None)


def _label(call: Call, policy: Policy) -> str | None:
    try:
        label = policy.label(call) if policy.label else None
    except Exception as error:  # It is for the operator's ease, and no reason to fail a call.
        log.error("A policy's label raised %s.", type(error).__name__)
        return None
    return None if label is None else _short(str(label)[: limits.LABEL_CHARACTERS])


def _short(text: str) -> str:
    return text[:255] if text.isascii() else text[:255].encode(errors="backslashreplace").decode()


def as_bound(call: Call, policy: Policy) -> Call:
    """Space around a key does not make another key, so it must not make other arguments."""
    for name in filter(names_the_key, call.arguments):
        if isinstance(key := call.arguments[name], str) and key != key.strip():
            call = replace(call, arguments={**call.arguments, name: key.strip()})
    return without_arguments(call, policy.ignore_arguments)


def as_accepted(call: Call) -> Call:
    """Hide the key from a tool that would reject it as an unknown argument."""
    schema = (call.tool or {}).get("inputSchema") or {}
    if schema.get("additionalProperties") is not False:
        return call
    declared = schema.get("properties", {})
    return without_arguments(call, [name for name in call.arguments if names_the_key(name) and name not in declared])


def without_arguments(call: Call, names: Collection[str]) -> Call:
    if not any(name in call.arguments for name in names):
        return call
    return replace(call, arguments={name: value for name, value in call.arguments.items() if name not in names})
