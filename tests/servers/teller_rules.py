"""The teller's guard, in process and for `--guard`.

`TELLER_GUARD` holds its options as JSON. A tag that starts with "rerun", "window" or "confirm" turns that policy on.
So does "approve", if the option `approvals` says how long a call waits.
While the file `TELLER_EFFECTS`.late exists, the clock is an hour ahead.
"""

import json
import logging
import os
import time

from mrtr_state import Guard, Policy
from tests.manager import page

options = json.loads(os.environ.get("TELLER_GUARD", "{}"))
retain, window, confirmed = options.pop("retain", 600), options.pop("repeat-window", 0), options.pop("confirm", None)


def policy(call):
    tag = str(call.arguments.get("tag"))
    return Policy(
        rerun_after_crash=tag.startswith("rerun"),
        retain=retain,
        repeat_window=60 if tag.startswith("window") else window,
        confirm=call.name == confirmed or tag.startswith("confirm"),
        approve=tag.startswith("approve"),
    )


def clock():
    return time.time() + 3600 * os.path.exists(f"{os.environ['TELLER_EFFECTS']}.late")


def record_telemetry(path):
    """Write each of the library's log lines and spans to a file."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Spans(SpanProcessor):
        def on_end(self, span):
            if span.name.startswith("mrtr_state"):
                with open(path, "a") as file:
                    file.write(span.to_json(indent=None) + "\n")

    (provider := TracerProvider()).add_span_processor(Spans())
    trace.set_tracer_provider(provider)
    logging.getLogger("mrtr_state").setLevel(logging.DEBUG)
    logging.getLogger("mrtr_state").addHandler(logging.FileHandler(path))


if telemetry := options.pop("telemetry", None):
    record_telemetry(telemetry)
if user_in_meta := options.pop("user_in_meta", None):
    options["principal"] = lambda call: call.meta.get(user_in_meta)
if "approvals" in options:
    options["approvals"] = page(wait=options["approvals"])
guard = Guard.from_env(audience="teller", policy=policy, clock=clock, **options)
