"""The session that a claimed handler gets on an older protocol version."""

import copy
from functools import partial
from typing import Any

from mcp.server.session import ServerSession
from mcp.shared.exceptions import MCPError

from ...core.protocol import outcomes
from ...core.request import Leg


class _Session(ServerSession):
    leg: Leg

    async def send_request(self, *args: Any, **kwargs: Any) -> Any:
        assert self.leg.request.asker
        answer = await self.leg.request.asker.unless_hung_up(
            partial(super().send_request, *args, **kwargs), self.leg.deadline
        )
        if answer is None:  # An error, since a careless handler would take any answer for a yes.
            raise MCPError(outcomes.REFUSED, "The call was cancelled or ran out of time while its question was open.")
        return answer


def ending_with_the_call(session: ServerSession, leg: Leg) -> ServerSession:
    """A claimed leg outlives a cancellation. Its open question must not, or a late yes would act."""
    own: Any = copy.copy(session)
    own.__class__, own.leg = _Session, leg
    return own  # type: ignore[no-any-return]
