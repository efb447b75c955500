from examples.rig.wire import accept

YES, NO = {"confirm": accept(confirm=True)}, {"confirm": accept(confirm=False)}
MUTE = {"capabilities": {}}


def message(reply):
    return reply.questions["confirm"]["params"]["message"]


def code_of(reply):
    return reply.result["_meta"]["mrtr-state/confirmation-code"]
