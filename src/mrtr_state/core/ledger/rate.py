"""How many flows each principal may open on this worker."""

from collections import OrderedDict

from ..tokens import Clock


class Rate:
    """Each principal's minute begins with its first flow."""

    def __init__(self, per_minute: int, clock: Clock) -> None:
        self._per_minute, self._clock = per_minute, clock
        self._minutes: OrderedDict[bytes, tuple[float, int]] = OrderedDict()  # when each ends, and its count

    def take(self, principal: bytes) -> bool:
        now = self._clock()
        while self._minutes and next(iter(self._minutes.values()))[0] <= now:
            self._minutes.popitem(last=False)
        ends, count = self._minutes.get(principal, (now + 60, 0))
        self._minutes[principal] = (ends, min(count + 1, self._per_minute))
        return count < self._per_minute

    def give_back(self, principal: bytes) -> None:
        if minute := self._minutes.get(principal):
            self._minutes[principal] = (minute[0], max(0, minute[1] - 1))
