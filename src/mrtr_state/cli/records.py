"""The commands for whoever is on call."""

import re

from ..guard.guard import Guard, doors_of
from ..ledger import operator
from ..protocol import Refused


async def free(text: str) -> None:
    if not re.fullmatch("[0-9a-fA-F]{64}", text := text.strip().rstrip(".")):
        raise ValueError("A record's id is 64 hex digits. The outcome_unknown message and the log give it.")
    guard = Guard.from_env()
    config = doors_of(guard).config
    if not (config.ledger and config.shared):
        raise ValueError("Set MRTR_STATE_KEYS and MRTR_STATE_STORE as the workers have them.")
    try:
        await operator.free(config.ledger.records, bytes.fromhex(text))
    except Refused:
        raise ValueError("The store cannot be reached.") from None
    finally:
        await guard.aclose()
    print("Freed. The next call with its key will run.")
