"""The handlers that the flows in tests/vectors were begun with."""

import datetime

from pydantic import BaseModel

from mrtr_state import Flow, NoEffect, interactive
from tests.desk import asks, says

runs = []


class Guest(BaseModel):
    name: str


def first_day() -> datetime.date:
    runs.append("remember")
    return datetime.date(2027, 1, 1)


def register() -> int:
    runs.append("step")
    return 7


@interactive
async def sign(flow: Flow):
    guest = await flow.ask("guest", "Who?", Guest)
    day = await flow.remember("day", first_day)
    number = await flow.step("register", register)
    await flow.confirm("sure", "Sure?")
    return f"{guest.name}, {day.isoformat()}, {number}"


async def handler(call):
    if call.name == "sign":
        return says(await sign())
    if not call.answers:
        return asks(state="plain")
    if call.answers["room"]["action"] != "accept":
        raise NoEffect
    runs.append("book")
    return says(f"Booked {call.answers['room']['content']['room']} with {call.state}.")
