"""The demo's rows. Each plays a client against two workers, and reports what is in the database afterwards."""

import datetime
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from examples.rig.wire import Json, Reply, Wire, accept

from . import rooms

_dates = (str(datetime.date(2027, 1, 1) + datetime.timedelta(days)) for days in itertools.count())
CINDER = {"room": accept(room="cinder")}


class Visit:
    """One client's dealings, on a date of their own."""

    def __init__(self, wire: Wire, urls: Sequence[str]) -> None:
        self.wire, self.urls, self.date = wire, urls, next(_dates)
        self.arguments: Json = {"date": self.date, "attendees": 6}
        self.taken_by_others = 0
        self.same_reply = False

    async def leg(self, token: object = None, answers: Json | None = None, worker: int = 0, **options: Any) -> Reply:
        return await self.wire.call(self.urls[worker], "book_room", self.arguments, token, answers, **options)

    async def answer(self, response: Json, worker: int = 0) -> Reply:
        return await self.leg((await self.leg()).token, {"room": response}, worker)

    def report(self, reply: Reply) -> str:
        if booked := rooms.booked(self.date)[self.taken_by_others :]:
            return " + ".join(booked) + (", same reply" if self.same_reply else "")
        if reply.questions:
            return "none: asks"
        if reply.reason in (None, "declined") and "declined" in reply.text:
            return "none: declined"
        return "none: refused"


async def foreign_user(visit: Visit) -> Reply:
    return await visit.leg((await visit.leg(user="mallory")).token, CINDER)


async def foreign_date(visit: Visit) -> Reply:
    return await visit.leg((await Visit(visit.wire, visit.urls).leg()).token, CINDER)


async def resend(visit: Visit) -> Reply:
    token = (await visit.leg()).token
    first, second = await visit.leg(token, CINDER), await visit.leg(token, CINDER)
    visit.same_reply = first.text == second.text
    return second


async def taken_meanwhile(visit: Visit) -> Reply:
    token = (await visit.leg()).token
    rooms.book("cinder", visit.date)
    visit.taken_by_others = 1
    return await visit.leg(token, CINDER)


async def restart(visit: Visit) -> Reply:
    visit.arguments["idempotency_key"] = f"booking-{visit.date}"
    first, second = await visit.answer(CINDER["room"]), await visit.leg()
    visit.same_reply = not second.questions and first.text == second.text
    return second


@dataclass(frozen=True)
class Scene:
    title: str
    right: str
    play: Callable[[Visit], Awaitable[Reply]]
    needs_business_rule: bool = False

    async def outcome(self, wire: Wire, urls: Sequence[str]) -> str:
        visit = Visit(wire, urls)
        return visit.report(await self.play(visit))


SCENES = [
    Scene("1  cinder, legs on two workers", "cinder", lambda visit: visit.answer(CINDER["room"], worker=1)),
    Scene("2a garbage state", "none: refused", lambda visit: visit.leg("garbage", CINDER)),
    Scene("2b another user's state", "none: refused", foreign_user),
    Scene("2c another date's state", "none: refused", foreign_date),
    Scene("3  an answer, never asked", "none: asks", lambda visit: visit.leg(None, CINDER)),
    Scene("4a accept, no content", "none: asks", lambda visit: visit.answer({"action": "accept"})),
    Scene("4b accept, field roomName", "none: asks", lambda visit: visit.answer(accept(roomName="cinder"))),
    Scene("5  atlantis", "none: asks", lambda visit: visit.answer(accept(room="atlantis"))),
    Scene("6  aurora, for six", "none: asks", lambda visit: visit.answer(accept(room="aurora")), True),
    Scene("7  second leg sent again", "cinder, same reply", resend),
    Scene("8  cinder taken meanwhile", "none: asks", taken_meanwhile, True),
    Scene("9  the user declines", "none: declined", lambda visit: visit.answer({"action": "decline"})),
    Scene("10 whole flow again, with a key", "cinder, same reply", restart),
]
