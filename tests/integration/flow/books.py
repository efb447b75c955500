"""A table of entries in a real database, and a flow that writes one."""

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Flow, interactive
from tests.desk import says

ADD = sa.text("INSERT INTO books VALUES (:tag)")
YES = {"sure": accept(sure=True)}


class Books:
    def __init__(self, url, tag):
        self.url, self.tag, self.engine = url, tag, sa.create_engine(url)
        with self.engine.begin() as db:
            db.execute(sa.text("CREATE TABLE IF NOT EXISTS books (tag text)"))

    def write(self, db, then=lambda db: None) -> str:
        db.execute(ADD, {"tag": self.tag})
        then(db)
        return "SECRET"

    async def write_async(self, db: AsyncConnection | AsyncSession, then=lambda db: None) -> str:
        return await db.run_sync(self.write, then)

    def writer_for(self, bind):
        return self.write_async if "async" in type(bind).__name__.lower() else self.write

    def take(self):
        """How many entries were written since the last look."""
        with self.engine.begin() as db:
            return db.execute(sa.text("DELETE FROM books WHERE tag = :tag"), {"tag": self.tag}).rowcount


def writing(bind, fn, *args, asks=False, resume=True):
    @interactive(resume=resume)
    async def refund(flow: Flow):
        if asks:
            await flow.confirm("sure", "Sure?")
        return await flow.transact("books", bind, fn, *args)

    return refund


async def leg(guard, fn, token=None, **arguments):
    """With a token, it says yes."""

    async def handler(call):
        try:
            return says(await fn())
        except (ValueError, OSError, sa.exc.SQLAlchemyError) as error:  # as a framework does
            return says(type(error).__name__, isError=True)

    return Reply(await guard.handle(Call("tools/call", "refund", arguments, token=token, answers=YES), handler))


def keyed(guard, fn, key="k"):
    return leg(guard, fn, idempotency_key=key)
