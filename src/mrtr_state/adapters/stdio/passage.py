"""What the guard lets pass, in one direction.

A request goes on under a new id. The guard sends requests of its own, and no id is safe from the sender's next one.
"""

from functools import partial

from ...core.protocol import Json, outcomes
from ..jsonrpc import id_text, is_response
from .peer import Peer, Response

_SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"
_UNANSWERED = outcomes.error(outcomes.INTERNAL_ERROR, "The other side has stopped, or its reply cannot be read.")


def naming(cancellation: Json, id: object) -> Json:
    return {**cancellation, "params": {**cancellation["params"], "requestId": id}}


class Passage:
    def __init__(self, sender: Peer, receiver: Peer) -> None:
        self._sender, self._receiver = sender, receiver
        self._open: dict[str, tuple[object, object]] = {}  # the sender's id and the new one, by the latter's text

    def send(self, message: Json) -> None:
        match message:
            case {"method": "notifications/cancelled"}:
                self._cancel(message)
            case {"method": _, "id": id} if id is not None:
                self._request(message)
            case {"id": id} if id is not None and is_response(message):
                self._sender.resolve(id, message)
            case _:
                self._receiver.tell(message)

    def has(self, new_id: object) -> bool:
        return id_text(new_id) in self._open

    def senders_id(self, new_id: object) -> object:
        return self._open[id_text(new_id)][0] if self.has(new_id) else None

    def restore_subscription_id(self, message: Json) -> None:
        """The receiver names a subscription by the id of its request."""
        match message.get("params") or message.get("result"):
            case {"_meta": dict(meta)} if self.has(meta.get(_SUBSCRIPTION)):
                meta[_SUBSCRIPTION] = self.senders_id(meta[_SUBSCRIPTION])

    def _request(self, message: Json) -> None:
        try:
            new_id, response = self._receiver.request(message)
        except BrokenPipeError:
            return self._sender.respond(message["id"], _UNANSWERED)
        self._open[id_text(new_id)] = (message["id"], new_id)
        response.add_done_callback(partial(self._respond, new_id))

    def _respond(self, new_id: object, response: Response) -> None:
        if self.has(new_id):
            id, _ = self._open.pop(id_text(new_id))
            self._sender.tell({**(response.result() or _UNANSWERED), "id": id})

    def _cancel(self, cancellation: Json) -> None:
        """One that names no open request is dropped, or it could hit one of the guard's."""
        params = cancellation.get("params")
        cancelled = params.get("requestId") if isinstance(params, dict) else None
        for new_id in [new_id for id, new_id in self._open.values() if id == cancelled]:
            del self._open[id_text(new_id)]
            self._receiver.resolve(new_id, None)
            self._receiver.tell(naming(cancellation, new_id))
