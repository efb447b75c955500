"""Meeting rooms and their bookings."""

from typing import Annotated

from pydantic import Field

from examples.rig.database import Database

SEATS = {"aurora": 4, "basalt": 8, "cinder": 8}

Key = Annotated[
    str | None,
    Field(
        description="A unique string for this action, such as a UUID. If you repeat a call because its reply was "
        "lost or unclear, send the same key and arguments. For a new action, send a new key."
    ),
]

db = Database("CREATE TABLE IF NOT EXISTS bookings (date TEXT, room TEXT, UNIQUE (date, room))")


def booked(date: str) -> list[str]:
    return [room for (room,) in db.run("SELECT room FROM bookings WHERE date = ? ORDER BY rowid", date)]


def check_availability(date: str, attendees: int) -> list[str]:
    """List the rooms that are free on a date and large enough."""
    taken = booked(date)
    return [room for room, seats in SEATS.items() if seats >= attendees and room not in taken]


def book(room: str, date: str) -> None:
    db.run("INSERT INTO bookings VALUES (?, ?)", date, room)
