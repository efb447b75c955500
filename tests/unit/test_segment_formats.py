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
    assert sha256(TEXT).hexdigest() == "93a914f79c18805ecac202b1378450290e375fd1b89999132101080b8b0e33a6"


async def test_a_long_flow_resumes_from_its_segment():
    @interactive(resume=True)
    async def book(flow: Flow):
        numbers = [await flow.step(str(number), never) for number in range(120)]
        text = await flow.remember("long", never)
        await flow.ensure("pay", pay)
        return says(f"{sum(numbers)} {len(text)}")

    reply = await call(await restored("long", json.loads(TEXT)), lambda call: book(), {"idempotency_key": "k"})
    assert reply.text == "7140 12500"
