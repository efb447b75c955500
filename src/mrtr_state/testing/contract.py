"""The contract that every store must pass."""

import asyncio
import os
from collections.abc import Awaitable, Callable

from ..core.store import Entry, Store

A, B, C = b"a" * 16, b"\x00" * 16, b"\xff" * 16
MINUTE = 60

RollBack = Callable[[], Awaitable[object]]


async def check_store(store: Store, other: Store | None = None, *, roll_back: RollBack | None = None) -> None:
    """Raise `AssertionError`, naming the rule, unless `store` keeps the contract of `Store`.

    `other` is a second object for the same storage, as another worker would have. This takes a few seconds, and
    writes entries with random ids that expire within a minute. For a store that notices rollbacks, `roll_back` makes
    it doubt the entries that it has, as a restart or a failover would.
    """
    for rule in (_swaps, _retries, _keeps_bytes, _has_one_winner, _ages_and_expires, _removes, _reopens):
        await rule(store, other or store, os.urandom(32).hex())
    if roll_back:
        await _doubts(store, roll_back, os.urandom(32).hex())


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise AssertionError(f"The store breaks its contract: {rule}.")


def _is(entry: object, version: bytes, data: bytes) -> bool:
    return isinstance(entry, Entry) and (entry.version, entry.data, entry.doubtful) == (version, data, False)


async def _swaps(store: Store, other: Store, id: str) -> None:
    _require(await store.read(id) is None, "an unknown id reads as None")
    _require(await store.swap(id, A, B, b"x", MINUTE) is None, "a swap from a version finds no entry, and says None")
    _require(await store.swap(id, A, A, b"x", MINUTE) is None, "a renewal finds no entry, and says None")
    _require(await store.read(id) is None, "a failed swap creates nothing")
    _require(await store.swap(id, None, A, b"1", MINUTE, claim=True, keyed=True) is True, "a swap from None creates")
    _require(_is(await other.read(id), A, b"1"), "a write is seen at once, by every worker")
    for wrong in (None, C):
        _require(_is(await other.swap(id, wrong, B, b"2", MINUTE), A, b"1"), "a failed swap returns what it found")
    _require(_is(await store.read(id), A, b"1"), "a failed swap changes nothing")
    _require(await other.swap(id, A, B, b"2", MINUTE, claim=True) is True, "a swap from the current version writes")
    _require(_is(await store.swap(id, A, C, b"3", MINUTE), B, b"2"), "an old version no longer matches")


async def _retries(store: Store, other: Store, id: str) -> None:
    for expected, version in ((None, A), (None, A), (A, B), (A, B)):
        _require(await store.swap(id, expected, version, b"x", MINUTE) is True, "to find its own version is success")


async def _keeps_bytes(store: Store, other: Store, id: str) -> None:
    for data in (b"", bytes(range(256)), os.urandom(2 << 20)):
        await store.swap(id, None, B, data, MINUTE)
        _require(_is(await other.read(id), B, data), "any bytes come back as they were written")


async def _has_one_winner(store: Store, other: Store, id: str) -> None:
    expected = None
    for _ in range(3):
        versions = [os.urandom(16) for _ in range(64)]
        swaps = [
            (store, other)[n % 2].swap(id, expected, version, version, MINUTE) for n, version in enumerate(versions)
        ]
        results = await asyncio.gather(*swaps)
        _require(results.count(True) == 1, "of concurrent swaps from one version, exactly one writes")
        expected = versions[results.index(True)]
        _require(all(found is True or _is(found, expected, expected) for found in results), "losers see the winner")


async def _ages_and_expires(store: Store, other: Store, id: str) -> None:
    brief = os.urandom(32).hex()
    await store.swap(brief, None, A, b"x", 0.2)
    await store.swap(id, None, A, b"x", 0.9)
    await store.swap(id, A, A, b"x", MINUTE)
    await asyncio.sleep(1)
    old = await other.read(id)
    _require(old, "a write sets a new time to live")
    _require(old and 0.9 <= old.age < MINUTE, "age is the seconds since the last write")
    _require(await store.swap(id, A, A, b"x", MINUTE) is True, "a renewal keeps its version")
    renewed = await other.read(id)
    _require(old and renewed and renewed.age < old.age, "a renewal resets the age")
    _require(await other.read(brief) is None, "an expired entry reads as None")
    _require(await store.swap(brief, A, B, b"x", MINUTE) is None, "an expired entry matches no version")
    _require(await store.swap(brief, None, B, b"x", MINUTE) is True, "an expired entry can be created again")


async def _removes(store: Store, other: Store, id: str) -> None:
    await store.swap(id, None, A, b"x", MINUTE)
    _require(_is(await store.swap(id, B, C, b"", 0), A, b"x"), "a removal needs the current version")
    _require(await store.swap(id, A, C, b"", 0) is True and await other.read(id) is None, "a ttl of 0 removes")


async def _reopens(store: Store, other: Store, id: str) -> None:
    await store.swap(id, None, A, b"x", MINUTE)
    await store.aclose()
    _require(_is(await store.read(id), A, b"x"), "a closed store opens again, with its entries")
    await store.aclose()
    await other.aclose()


async def _doubts(store: Store, roll_back: RollBack, id: str) -> None:
    await store.swap(id, None, A, b"x", MINUTE)
    await roll_back()
    found = await store.swap(id, A, B, b"y", MINUTE, claim=True)
    _require(isinstance(found, Entry) and found.doubtful, "a claim does not match a doubtful entry")
    _require(await store.swap(id, A, B, b"y", MINUTE) is True, "any other swap matches a doubtful entry")
    _require((found := await store.read(id)) and found.doubtful, "a write does not clear the doubt")
    await store.swap(fresh := os.urandom(32).hex(), None, A, b"x", MINUTE)
    _require(_is(await store.read(fresh), A, b"x"), "a new entry is not doubtful")
    await store.aclose()
