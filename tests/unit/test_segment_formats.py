"""The frozen record and segment of a long flow. They must open in every later release."""

import json
from hashlib import sha256
from pathlib import Path

from mrtr_state import Flow, interactive
from tests.desk import says
from tests.unit.test_appended_formats import call, restored

TEXT = (Path(__file__).parents[1] / "vectors/v1-segments.json").read_bytes()


def never() -> int | str:
    raise AssertionError


def pay() -> None: ...


def test_the_vectors_are_unchanged():
    assert sha256(TEXT).hexdigest() == "62b5f3043cfd233a4d8e5e17686f980cb1c5bc031bc9031d4d3dcf4d4af89a7a"


async def test_a_long_flow_resumes_from_its_segment():
    @interactive(resume=True)
    async def book(flow: Flow):
        numbers = [await flow.step(str(number), never) for number in range(120)]
        text = await flow.remember("long", never)
        await flow.ensure("pay", pay)
        return says(f"{sum(numbers)} {len(text)}")

    reply = await call(await restored("long", json.loads(TEXT)), lambda call: book(), {"idempotency_key": "k"})
    assert reply.text == "7140 12500"
