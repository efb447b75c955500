"""The session that a claimed handler gets on an older protocol version."""

import copy
from functools import partial
from typing import Any

from mcp.server.session import ServerSession
from mcp.shared.exceptions import MCPError

from ...guard.turn import Turn
from ...protocol import outcomes


class _Session(ServerSession):
    turn: Turn

    async def send_request(self, *args: Any, **kwargs: Any) -> Any:
        assert self.turn.bridge
        answer = await self.turn.bridge.unless_hung_up(
            partial(super().send_request, *args, **kwargs), self.turn.deadline
        )
        if answer is None:  # An error, since a careless handler would take any answer for a yes.
            raise MCPError(outcomes.REFUSED, "The call was cancelled or ran out of time while its question was open.")
        return answer


def ending_with_the_call(session: ServerSession, turn: Turn) -> ServerSession:
    """A claimed leg outlives a cancellation. Its open question must not, or a late yes would act."""
    own: Any = copy.copy(session)
    own.__class__, own.turn = _Session, turn
    return own  # type: ignore[no-any-return]
