"""A step whose key is no string."""

import asyncio

from mrtr_state import Flow, interactive


async def test_a_key_that_is_no_string_is_refused_among_concurrent_steps(play):
    @interactive
    async def book(flow: Flow):
        async def helper(what):
            await flow.step([what], play.act, what)

        await flow.confirm("sure", "Sure?")
        await asyncio.gather(helper("pay"), helper("mail"))

    await play.start(book)
    reply = await play.answer(True)
    assert (reply.result["isError"], "key" in reply.text, play.effects) == (True, True, [])
