"""The careless server, unchanged, behind the guard."""

from typing import Any

from examples.rig.serving import serve
from mrtr_state import Call, Guard, InvalidAnswer, Policy, protect

from .careless import server
from .rooms import check_availability


def room_is_free(call: Call, answers: dict[str, Any]) -> None:
    """The one rule that the form's schema does not hold."""
    free = check_availability(call.arguments["date"], int(call.arguments["attendees"]))
    if answers["room"]["content"]["room"] not in free:
        raise InvalidAnswer("That room is taken or too small.")


protect(server, Guard.from_env(policies={"book_room": Policy(check=room_is_free)}))

if __name__ == "__main__":
    serve(server)
