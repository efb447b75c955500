"""An effect and its receipt in one commit, on real databases."""

import asyncio
import os

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

from mrtr_state import Flow, Guard, Refused, interactive
from mrtr_state.core.tokens.canonical import digest
from mrtr_state.flow import receipts
from mrtr_state.flow.receipts import RECEIPTS
from mrtr_state.testing import crashes, run
from tests.integration.flow.books import keyed, writing
from tests.unit.flow.results import EXACT, described, returning


async def test_wherever_its_worker_dies_it_has_one_effect(books, binds, kind):
    bind = binds.of_kind(kind, books.url)
    outcomes = {
        point: (result, books.take()) async for point, result in crashes(writing(bind, books.writer_for(bind)), {})
    }
    assert (set(outcomes.values()), "after step 'books'" in outcomes) == ({("SECRET", 1)}, True)
    with books.engine.connect() as db:
        assert not any(b"SECRET" in (row.result or b"") for row in db.execute(RECEIPTS.select()))


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
async def test_of_workers_that_race_over_one_receipt_one_commits(books, level):
    engine = books.engine if "sqlite" in books.url else books.engine.execution_options(isolation_level=level)
    for _ in range(10):
        work = receipts.Work(os.urandom(32).hex(), books.write, lambda value: os.urandom(8))
        results = await asyncio.gather(*(asyncio.to_thread(receipts.run, engine, work) for _ in range(8)))
        assert (len(set(results)), books.take()) == (1, 1)


async def test_a_transaction_that_rolls_back_frees_the_key(books):
    guard = Guard()
    assert (await keyed(guard, writing(books.engine, books.write, lambda db: int("x")))).text == "ValueError"
    assert ((await keyed(guard, writing(books.engine, books.write))).text, books.take()) == ("SECRET", 1)


@pytest.mark.parametrize("session", [False, True])
@pytest.mark.parametrize("misdeed", ["commit", "commit and fail", "raw rollback"])
async def test_a_function_that_ends_the_transaction_itself_is_found_out(books, session, misdeed):
    def then(db):
        if "rollback" in misdeed:
            db.execute(sa.text("ROLLBACK"))
        if "commit" in misdeed:
            db.commit()
        if "fail" in misdeed:
            raise ValueError

    guard, refund = Guard(), writing(sessionmaker(books.engine) if session else books.engine, books.write, then)
    assert [(await keyed(guard, refund)).reason for _ in range(2)] == ["outcome_unknown"] * 2
    assert books.take() == misdeed.startswith("commit")


async def test_a_savepoint_is_no_commit(books):
    def then(db):
        with db.begin_nested():
            books.write(db)

    assert (await run(writing(sessionmaker(books.engine), books.write, then), {}), books.take()) == ("SECRET", 2)


async def test_autocommit_is_refused_before_anything_is_written(books):
    reply = await keyed(Guard(), writing(books.engine.execution_options(isolation_level="AUTOCOMMIT"), books.write))
    assert ("AUTOCOMMIT" in reply.text, "No step ran" in reply.text, books.take()) == (True, True, 0)


@pytest.mark.parametrize(("result", "text"), [(None, "ended the transaction"), (b"garbage", "unreadable")])
async def test_a_receipt_without_a_usable_result_is_unknown(books, result, text):
    await run(writing(books.engine, books.write), {})

    @interactive
    async def refund(flow: Flow):
        with books.engine.begin() as db:
            id = digest("receipt", flow._replayer.leg.seed.hex(), "books").hex()
            db.execute(RECEIPTS.insert(), {"id": id, "created": 0, "result": result})
        await flow.transact("books", books.engine, books.write)

    with pytest.raises(Refused, match=text):
        await run(refund, {})
    assert books.take() == 1


async def test_a_wrong_bind_or_function_names_the_fix(books):
    with books.engine.connect() as connection, pytest.raises(TypeError, match="Engine or sessionmaker"):
        await run(writing(connection, books.write), {})
    with pytest.raises(TypeError, match="plain def"):
        await run(writing(books.engine, books.write_async), {})


@pytest.mark.parametrize("name", ["a field's validator", "models alike", "bytes in a dict", "a zone"])
async def test_a_receipt_gives_the_value_that_was_made(books, name):
    refund = writing(books.engine, returning(*EXACT[name]))
    assert {described(result) async for _, result in crashes(refund, {})} == {described(EXACT[name][1])}


async def test_a_result_that_cannot_be_kept_commits_nothing(books):
    def write(db) -> int:
        return books.write(db)

    assert ("does not match" in (await keyed(Guard(), writing(books.engine, write))).text, books.take()) == (True, 0)
