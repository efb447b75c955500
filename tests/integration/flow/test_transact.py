"""An effect and its receipt in one commit, on real databases."""

import asyncio
import contextlib
import os

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from examples.rig.wire import Reply
from mrtr_state import Call, Flow, Guard, Refused, interactive
from mrtr_state.core.tokens.canonical import digest
from mrtr_state.flow import receipts
from mrtr_state.flow.receipts import RECEIPTS
from mrtr_state.testing import crashes, run
from tests.desk import says

ADD = sa.text("INSERT INTO books VALUES (:tag)")


class Books:
    def __init__(self, url, tag):
        self.url, self.tag, self.engine = url, tag, sa.create_engine(url)
        with self.engine.begin() as db:
            db.execute(sa.text("CREATE TABLE IF NOT EXISTS books (tag text)"))

    def write(self, db, then=lambda db: None) -> str:
        db.execute(ADD, {"tag": self.tag})
        then(db)
        return "SECRET"

    async def write_async(self, db) -> str:
        await db.execute(ADD, {"tag": self.tag})
        return "SECRET"

    def take(self):
        """How many entries were written since the last look."""
        with self.engine.begin() as db:
            return db.execute(sa.text("DELETE FROM books WHERE tag = :tag"), {"tag": self.tag}).rowcount


@pytest.fixture(params=["sqlite", "postgres"])
def books(request, tmp_path, tag):
    url = f"sqlite:///{tmp_path}/books.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_url").replace("postgresql", "postgresql+psycopg")
    yield (books := Books(url, tag))
    books.engine.dispose()


def writing(bind, fn, *args):
    @interactive(resume=True)
    async def refund(flow: Flow):
        return await flow.transact("books", bind, fn, *args)

    return refund


async def keyed(guard, fn):
    async def handler(call):
        try:
            return says(await fn())
        except (ValueError, sa.exc.DBAPIError) as error:  # as a framework does
            return says(type(error).__name__, isError=True)

    return Reply(await guard.handle(Call("tools/call", "refund", {"idempotency_key": "k"}), handler))


@pytest.mark.parametrize("kind", ["engine", "sessionmaker", "async engine", "async sessionmaker"])
async def test_wherever_its_worker_dies_it_has_one_effect(books, kind):
    engine = create_async_engine(books.url.replace("sqlite:", "sqlite+aiosqlite:"))
    binds = {"engine": books.engine, "sessionmaker": sessionmaker(books.engine)}
    bind = (binds | {"async engine": engine, "async sessionmaker": async_sessionmaker(engine)})[kind]
    refund = writing(bind, books.write_async if "async" in kind else books.write)
    outcomes = {point: (result, books.take()) async for point, result in crashes(refund, {})}
    await engine.dispose()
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


class Cutter:
    """A relay to PostgreSQL that drops the connection at a COMMIT. With `stay_down`, it takes no new ones."""

    def __init__(self, port):
        self.port, self.cut, self.stay_down, self.down = port, None, False, False

    async def serve(self, reader, writer):
        if self.down:
            return writer.close()
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        back = asyncio.create_task(self._copy(from_server, writer))
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if self.cut and b"COMMIT" in data:
                    back.cancel()
                    to_server.write(data if self.cut == "after" else b"")
                    self.cut, self.down = None, self.stay_down
                    break
                to_server.write(data)
        writer.close()
        to_server.close()

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)


@pytest.mark.parametrize(
    ("when", "stay_down", "first"),
    [("after", False, "SECRET"), ("before", False, "OperationalError"), ("after", True, "OperationalError")],
)
async def test_a_connection_that_drops_at_the_commit_gives_one_effect(postgres_url, tag, when, stay_down, first):
    url = sa.make_url(postgres_url).set(drivername="postgresql+psycopg")
    books, cutter, guard = Books(url, tag), Cutter(url.port), Guard()
    async with await asyncio.start_server(cutter.serve, "127.0.0.1") as relay:
        engine = sa.create_engine(url.set(port=relay.sockets[0].getsockname()[1]), poolclass=sa.NullPool)
        await run(refund := writing(engine, books.write), {})
        books.take()
        cutter.cut, cutter.stay_down = when, stay_down
        replies = [await keyed(guard, refund) for _ in range(1 + stay_down)]
        cutter.down = False
        assert (replies[0].text.split()[0], (await keyed(guard, refund)).text, books.take()) == (first, "SECRET", 1)
    books.engine.dispose()
