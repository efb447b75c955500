"""The way of a leg. Each stage takes values and returns one.

admit -> enter -> judge -> run -> settle
           |        '-> ask again --^
           '-> replay, wait or refuse
"""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from ..ledger.ledger import Start
from ..ledger.moves import Ending
from ..protocol import Call, Effect, Handler, jsontext, outcomes
from ..tokens import Continuation, Token, decode_state, milliseconds, too_deep
from . import turn
from .admission import Admitted, admit, authorize, with_tool
from .bridge import Bridge
from .config import Site
from .host import Host
from .keys import as_accepted
from .questions import Asking, cut_short, receive


@dataclass(frozen=True, slots=True, repr=False)
class Leg:
    site: Site
    handler: Handler
    host: Host
    bridge: Bridge | None

    async def serve(self, sent: Call) -> tuple[Call, Ending]:
        admitted, ledger = await admit(self.site, sent, self.host), self.site.config.ledger
        if ledger and admitted.attempt:  # The ledger enters, and settles the claim.
            return admitted.call, await ledger.run(admitted.attempt, partial(self._play, admitted))
        start = Start(admitted.reusable or Continuation(os.urandom(16), harmless=True), admitted.answers)
        return admitted.call, await self._settle_unclaimed(admitted, await self._play(admitted, start))

    async def _play(self, admitted: Admitted, start: Start) -> Ending:
        try:
            judged = await self._judge(admitted, start)
        except Exception as error:
            return Ending(None, Effect.NOT_REACHED, error=error)
        return judged if isinstance(judged, Ending) else await self._run(admitted, start, judged)

    async def _judge(self, admitted: Admitted, start: Start) -> Call | Ending:
        """The call with its state and a valid answer to every question, or an ending that needs no handler."""
        call, continuation = admitted.call, start.continuation
        if not (start.claim or admitted.reusable):
            return call
        call = await with_tool(self.site, call, self.host)
        if continuation.state is not None:
            call = replace(call, state=decode_state(continuation.state))
        asking = Asking(jsontext.loads(continuation.questions), jsontext.loads(continuation.kept), continuation.tries)
        asking = await receive(call, admitted.policy, asking, start.answers)
        if not asking.reasons:
            return replace(call, answers=asking.kept) if asking.kept else call
        if refused := asking.dead_end():
            return cut_short(call, refused, continuation.effect, rejected=True)
        again = msgspec.structs.replace(continuation, kept=jsontext.dumps(asking.kept), tries=asking.tries)
        return Ending(outcomes.question(asking.shown), again.effect, again, rejected=True)

    async def _run(self, admitted: Admitted, start: Start, call: Call) -> Ending:
        so_far, claim, judge = start.continuation, start.claim, partial(self._judge_again, admitted)
        call = as_accepted(call) if call.tool else call
        given = turn.Turn(
            call, self.host, so_far.seed, so_far.tries, so_far.effect, admitted.single_use, claim, self.bridge, judge
        )
        return await turn.run(given, self.handler)

    async def _judge_again(self, admitted: Admitted, asking: Asking, responses: Any) -> Asking:
        """An answer that came over the bridge is authorized and judged as a leg's would be."""
        await authorize(self.site, admitted.call, self.host)
        return await receive(await with_tool(self.site, admitted.call, self.host), admitted.policy, asking, responses)

    async def _settle_unclaimed(self, admitted: Admitted, ending: Ending) -> Ending:
        config = self.site.config
        if not (ending.continuation and ending.reply):
            return replace(ending, untouched=False) if admitted.reusable else ending
        if admitted.binding is None:
            raise too_deep()
        if config.ledger and admitted.single_use:
            return Ending(await config.ledger.begin(admitted.binding, ending.continuation, ending.reply), ending.effect)
        token = Token(b"", b"", milliseconds(config.clock() + config.ttl), admitted.binding, 0, ending.continuation)
        return Ending(outcomes.with_state(ending.reply, config.issuer.issue(token)), ending.effect)
