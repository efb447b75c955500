"""Sealing and opening one token."""

import hashlib
import json
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.fernet import Fernet
from itsdangerous import URLSafeTimedSerializer
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity

from mrtr_state import Call, Sealer

from .timing import race, table

SIZES = {"150 B": 150, "4 KB": 4000, "60 KB": 60_000}
KEY, ARGUMENTS = os.urandom(32), {"date": "2027-01-01", "attendees": 6}
CALL = Call("tools/call", "book_room", ARGUMENTS, principal="alice")


def state_of(size: int) -> str:
    """JSON text, as handlers write it."""
    return json.dumps([{"id": os.urandom(8).hex(), "seats": seats} for seats in range(size // 30)])[:size].ljust(size)


def contenders(state: str) -> dict[str, Callable[[], Any]]:
    """Each seals, opens, checks the binding, and returns the token."""
    sealer, fernet = Sealer(KEY, audience="room-desk"), Fernet(Fernet.generate_key())
    signer = URLSafeTimedSerializer(KEY, signer_kwargs={"digest_method": hashlib.sha256})
    security = RequestStateSecurity(keys=[KEY], bind_principal=lambda ctx: "alice")
    boundary, data = RequestStateBoundary(security, default_audience="room-desk"), state.encode()
    context: Any = SimpleNamespace(method="tools/call", params={"name": "book_room", "arguments": ARGUMENTS})

    def binding() -> bytes:
        text = json.dumps(["room-desk", "alice", "tools/call", "book_room", ARGUMENTS], sort_keys=True)
        return hashlib.sha256(text.encode()).digest()

    def ours() -> str:
        token = sealer.seal(state, CALL)
        assert sealer.open(token, CALL) == state
        return token

    def sdk() -> str:  # Its own two steps, without the middleware around them.
        token = context.params["requestState"] = boundary._seal(context, state)
        assert boundary._unseal(context)[0] == state
        return token

    def with_fernet() -> str:
        token = fernet.encrypt(binding() + state.encode()).decode()
        plain = fernet.decrypt(token, ttl=600)
        assert (plain[:32], plain[32:].decode()) == (binding(), state)
        return token

    def with_itsdangerous() -> str:
        token = signer.dumps(state, salt=binding())
        assert signer.loads(token, max_age=600, salt=binding()) == state
        return token

    def bare() -> bytes:
        encryptor, decryptor = Cobblestone256Encryptor(KEY, b"x"), Cobblestone256Decryptor(KEY, b"x")
        message = encryptor.update(data) + encryptor.finalize()
        assert decryptor.update(message) + decryptor.finalize() == data
        return message

    return {"Sealer": ours, "SDK": sdk, "Fernet": with_fernet, "itsdangerous": with_itsdangerous, "cipher alone": bare}


async def run(quick: bool) -> dict[str, dict[str, float]]:
    """Returns each contender's microseconds, by size."""
    figures, rows = {}, []
    for label, size in SIZES.items():
        field = contenders(state_of(size))
        result = await race(field, rounds=3 if quick else 200, repeats=max(2, 40_000 // (size + 1000)))
        figures[label] = {name: result.microseconds(name) for name in field}
        rows.append([label, *(f"{figures[label][n]:.0f} µs ({result.ratio(n, 'Sealer'):.2f})" for n in field)])
    table("Seal and open, and the time as a multiple of Sealer's", ["state", *field], rows)

    lengths = {name: len(seal()) for name, seal in contenders(state_of(150)).items()}
    table("Token characters for 150 B of state", list(lengths)[:-1], [list(lengths.values())[:-1]])
    assert lengths["Sealer"] == 456 < lengths["SDK"]
    return figures
