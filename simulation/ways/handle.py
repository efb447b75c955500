"""`Guard.handle`, as a framework of one's own would call it."""

import asyncio

from mrtr_state import Call, Flow, interactive

from ..facts import Json, Request
from ..handlers import Handler, listing, says
from .way import Ask, Way, capabilities_of, message_of, unless_left, version_of


class Handle(Way):
    async def exchange(self, request: Request, ask: Ask, leaving: asyncio.Future[str]) -> Json | None:
        serving = self.process.start(self._serve(request))
        reply = await unless_left(serving, leaving)
        serving.cancel()
        return reply

    async def _serve(self, request: Request) -> Json:
        params = message_of(request)["params"]
        call = Call(
            request.method,
            params["name"],
            params["arguments"],
            token=params.get("requestState"),
            answers=params.get("inputResponses"),
            meta=params["_meta"],
            tool=listing(destructive=True),
            capabilities=capabilities_of(request.client),
            protocol_version=version_of(request.client),
        )
        try:
            return await self.guard.handle(call, self._handler)
        except ConnectionError as error:
            return {"result": says(str(error), failed=True)}

    async def _handler(self, call: Call) -> Json:
        handler = Handler(self.world, call.arguments["sent_by"])
        if self.world.settings.handler != "interactive":
            return {"result": await handler.by_hand(call.state, call.answers)}

        @interactive(resume=self.world.settings.resume)
        async def buy(flow: Flow) -> str:
            return await handler.in_steps(flow, ConnectionError)

        return {"result": says(await buy())}
