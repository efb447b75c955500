"""`transact` takes a bind that is one transaction, and knows what became of that."""

import contextlib

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from mrtr_state import Guard
from mrtr_state.testing import run
from tests.integration.flow.books import ADD, Books, keyed, writing


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "books"
    tag: Mapped[str] = mapped_column(primary_key=True)


class Lost(Base):
    """Its table is never made, so a flush of it fails."""

    __tablename__ = "lost"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def other(tmp_path, tag):
    yield (other := Books(f"sqlite:///{tmp_path}/other.db", tag))
    other.engine.dispose()


def flush_in_vain(session):
    with contextlib.suppress(sa.exc.DBAPIError):
        session.add(Lost(id=1))
        session.flush()


@pytest.mark.parametrize("how", ["at the last flush", "at once", "caught"])
async def test_a_second_database_is_refused_before_it_is_written_to(books, other, binds, how):
    def then(session):
        session.add(Entry(tag=books.tag))
        with contextlib.suppress(Exception if how == "caught" else ()):
            if how != "at the last flush":
                session.flush()

    # A write that reached this engine would stay.
    second = binds.engine(other.url, isolation_level="AUTOCOMMIT")
    bind = binds.sessions(binds.engine(books.url), binds={Entry: second})
    reply = await keyed(Guard(), writing(bind, books.writer_for(bind), then))
    assert ("second database" in reply.text, "No step ran" in reply.text) == (True, True)
    assert (books.take(), other.take()) == (0, 0)


async def test_a_second_database_stays_shut_to_a_function_that_tries_again(books, other):
    def then(session):
        for _ in range(2):
            with contextlib.suppress(Exception):
                session.execute(sa.insert(Entry).values(tag=books.tag))

    second = other.engine.execution_options(isolation_level="AUTOCOMMIT")
    reply = await keyed(Guard(), writing(sessionmaker(books.engine, binds={Entry: second}), books.write, then))
    assert ("second database" in reply.text, books.take(), other.take()) == (True, 0, 0)


async def test_binds_that_all_name_one_engine_are_one_transaction(books, binds):
    def add(session) -> None:
        session.add(Entry(tag=books.tag))

    async def add_async(session) -> None:
        add(session)

    bind = binds.sessions(binds={Base: binds.engine(books.url)})
    await run(writing(bind, add if binds.driver == "sync" else add_async), {})
    assert books.take() == 1


async def test_a_session_inside_another_transaction_is_refused(books):
    with books.engine.begin() as outer:
        reply = await keyed(Guard(), writing(sessionmaker(outer), books.write))
    assert ("inside another transaction" in reply.text, books.take()) == (True, 0)


async def test_a_session_that_does_not_begin_by_itself_works(books, binds):
    bind = binds.sessions(binds.engine(books.url), autobegin=False)
    assert (await run(writing(bind, books.writer_for(bind)), {}), books.take()) == ("SECRET", 1)


ROLLBACKS = {
    "a caught flush": flush_in_vain,
    "a rollback": lambda db: db.rollback(),
    "a caught flush, then a rollback": lambda db: (flush_in_vain(db), db.rollback()),
    "a write after a rollback": lambda db: (db.rollback(), db.execute(ADD, {"tag": "late"})),
}


@pytest.mark.parametrize("then", ROLLBACKS.values(), ids=ROLLBACKS)
async def test_a_session_that_its_function_rolled_back_frees_the_key(books, binds, then):
    guard, bind = Guard(), binds.sessions(binds.engine(books.url))
    reply = await keyed(guard, writing(bind, books.writer_for(bind), then))
    assert ("Nothing was committed" in reply.text, reply.reason, books.take()) == (True, None, 0)
    assert ((await keyed(guard, writing(bind, books.writer_for(bind)))).text, books.take()) == ("SECRET", 1)


async def test_a_connection_that_its_function_rolled_back_is_a_known_outcome(books, binds):
    bind = binds.engine(books.url)
    reply = await keyed(Guard(), writing(bind, books.writer_for(bind), lambda db: db.rollback()))
    assert ("Nothing was committed" in reply.text, books.take()) == (True, 0)


async def test_a_failed_flush_in_a_savepoint_leaves_the_rest_to_commit(books, binds):
    def then(session):
        with contextlib.suppress(sa.exc.DBAPIError), session.begin_nested():
            session.add(Lost(id=1))

    bind = binds.sessions(binds.engine(books.url))
    assert (await run(writing(bind, books.writer_for(bind), then), {}), books.take()) == ("SECRET", 1)
