"""An `@interactive` handler on the desk's two workers, one leg at a time."""

import itertools

from examples.rig.wire import accept
from tests.desk import says

DECLINE, CANCEL, OPENED = {"action": "decline"}, {"action": "cancel"}, {"action": "accept"}


class Player:
    def __init__(self, desk):
        self.desk, self.effects, self._workers = desk, [], itertools.cycle("ab")

    async def act(self, what: str) -> str:
        self.effects.append(what)
        return f"did {what}"

    async def start(self, fn, call=None, **arguments):
        self._fn, self._call, self._arguments = fn, call, arguments
        return await self._leg(None, None)

    async def answer(self, response):
        """A dict is the whole response. Anything else is the value of the question's one field."""
        (key,) = self.reply.questions
        response = response if isinstance(response, dict) else accept(**{key: response})
        return await self._leg(self.reply.token, {key: response})

    @property
    def params(self):
        (request,) = self.reply.questions.values()
        return request["params"]

    async def _leg(self, token, answers):
        async def handler(call):
            return says(str(await self._fn()))

        worker = getattr(self.desk, next(self._workers))
        self.reply = await self.desk.leg(token, answers, on=worker, handler=handler, call=self._call, **self._arguments)
        return self.reply
