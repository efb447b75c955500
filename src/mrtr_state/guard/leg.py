"""The way of a leg. Each stage takes values and returns one.

admit -> enter -> judge -> gate -> run -> settle
           |        '--------'-> ask, or end --^
           '-> replay, wait or refuse
"""

import os
from functools import partial
from typing import Any

from ..ledger.ledger import Start
from ..ledger.moves import Ending
from ..policy import is_gated
from ..protocol import Call, Effect, Handler, InvalidState, Value, jsontext, outcomes, replace
from ..tokens import FLOW_BYTES, Continuation, Token, decode_state, milliseconds, too_deep
from . import turn
from .admission import Admitted, admit, authorize, with_tool
from .audit import Audit
from .bridge import Bridge
from .config import Site
from .gating import RULES, Gating, Run, by_code
from .host import Host
from .keys import about, as_accepted
from .questions import Asking, cut_short, receive


class Leg(Value, frozen=True):
    site: Site
    handler: Handler
    host: Host
    bridge: Bridge | None
    audit: Audit | None = None

    async def serve(self, sent: Call) -> tuple[Admitted, Ending]:
        admitted = await admit(self.site, sent, self.host)
        leg = self
        if hook := self.site.config.audit:
            flow = admitted.attempt.flow if admitted.attempt else os.urandom(FLOW_BYTES)
            leg = replace(self, audit=Audit(hook, flow, admitted.call))
            if self.bridge:
                self.bridge.audit = leg.audit
        return admitted, await leg.enter(admitted)

    async def enter(self, admitted: Admitted) -> Ending:
        ledger, audit = self.site.config.ledger, self.audit
        if ledger and admitted.attempt:  # The ledger enters, and settles the claim.
            claimed = ledger.run(admitted.attempt, partial(self.play, admitted), audit.ended if audit else None)
            return await (by_code(admitted.call, claimed) if admitted.by_code else claimed)
        start = Start(admitted.reusable or Continuation(os.urandom(16), harmless=True), admitted.answers)
        ending = await self._settle_unclaimed(admitted, await self.play(admitted, start))
        if audit and (audit.heard or not ending.untouched):
            await audit.ended(ending)
        return ending

    async def play(self, admitted: Admitted, start: Start) -> Ending:
        try:
            judged = await self._judge(admitted, start)
            run = judged if isinstance(judged, Ending) else await self._gate(admitted, start, judged)
        except Exception as error:
            return Ending(None, Effect.NOT_REACHED, error=error)
        return run if isinstance(run, Ending) else await run()

    async def _gate(self, admitted: Admitted, start: Start, call: Call) -> Ending | Run:
        marked = start.continuation.is_gates
        if not (marked or (call.method == "tools/call" and is_gated(admitted.policy))):
            return partial(self._run, admitted, start, call)
        answers, call = call.answers, await with_tool(self.site, call, self.host, admitted.policy)
        if marked:  # The handler gets an ordinary first leg.
            call = replace(call, answers=None)
        gating = Gating(self.site, self.host, self.bridge, admitted, start)
        return await gating.enter(call, answers, partial(self._run, admitted, start, call))

    async def _judge(self, admitted: Admitted, start: Start) -> Call | Ending:
        """The call with its state and a valid answer to every question, or an ending that needs no handler."""
        call, continuation = admitted.call, start.continuation
        if not (start.claim or admitted.reusable):
            return call
        if admitted.by_code and not (continuation.is_code or (start.dead and start.dead.checkpoint)):
            raise InvalidState("not issued as a code")
        call = await with_tool(self.site, call, self.host, admitted.policy)
        if continuation.state is not None and not continuation.is_gates:
            call = replace(call, state=decode_state(continuation.state))
        asking = Asking(jsontext.loads(continuation.questions), jsontext.loads(continuation.kept), continuation.tries)
        asking = await receive(call, RULES if continuation.is_gates else admitted.policy, asking, start.answers)
        if not asking.reasons:
            if self.audit:
                await self.audit.answered(asking.requests, asking.kept)
            return replace(call, answers=asking.kept) if asking.kept else call
        if refused := asking.dead_end():
            ending = cut_short(call, refused, continuation.effect, rejected=True)
            if call.method == "tools/call" and ending.effect is not Effect.NONE:
                await Gating(self.site, self.host, self.bridge, admitted, start).record(call, ending)
            return ending
        again = replace(continuation, kept=jsontext.dumps(asking.kept), tries=asking.tries)
        return Ending(outcomes.question(asking.shown), again.effect, again, rejected=True)

    async def _run(self, admitted: Admitted, start: Start, call: Call) -> Ending:
        call, judge = as_accepted(call) if call.tool else call, partial(self._judge_again, admitted)
        ledger = self.site.config.ledger if admitted.single_use else None
        given = turn.Turn(call, self.host, start, ledger, self.bridge, judge, self.audit)
        return await turn.run(given, self.handler)

    async def _judge_again(self, admitted: Admitted, asking: Asking, responses: Any) -> Asking:
        """An answer that came over the bridge is authorized and judged as a leg's would be."""
        await authorize(self.site, admitted.call, self.host)
        call = await with_tool(self.site, admitted.call, self.host, admitted.policy)
        return await receive(call, admitted.policy, asking, responses)

    async def _settle_unclaimed(self, admitted: Admitted, ending: Ending) -> Ending:
        config = self.site.config
        if not (ending.continuation and ending.reply):
            return replace(ending, untouched=False) if admitted.reusable else ending
        if admitted.binding is None:
            raise too_deep()
        if config.ledger and admitted.single_use:
            flow = self.audit.flow if self.audit else os.urandom(FLOW_BYTES)
            reply = await config.ledger.begin(
                flow, admitted.binding, about(admitted.call), ending.continuation, ending.reply
            )
            return Ending(reply, ending.effect)
        token = Token(b"", b"", milliseconds(config.clock() + config.ttl), admitted.binding, 0, ending.continuation)
        return Ending(outcomes.with_state(ending.reply, config.issuer.issue(token)), ending.effect)
