"""A guard that lets only those tools run that are not destructive. `READER` says which function finds that out."""

import os

from mrtr_state import Guard, Policy

READERS = {
    "authorize": {"authorize": lambda call: not call.destructive},
    "policy": {"policy": lambda call: Policy(require_key=call.destructive)},
    "idempotency_key": {
        "policy": Policy(require_key=True, idempotency_key=lambda call: None if call.destructive else "k")
    },
}


def guard_with(reader):
    return Guard(audience="desk", principal=lambda call: "ann", **READERS[reader])


guard = guard_with(os.environ.get("READER", "authorize"))
