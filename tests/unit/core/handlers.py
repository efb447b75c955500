"""A handler for tests that script each reply."""


def returning(*replies):
    """A handler that gives these replies in turn, and keeps the calls."""

    async def handler(call):
        handler.calls.append(call)
        reply = replies[min(len(handler.calls), len(replies)) - 1]
        if isinstance(reply, Exception):
            raise reply
        return reply

    handler.calls = []
    return handler
