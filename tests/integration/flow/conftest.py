import inspect

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from tests.integration.flow.books import Books


@pytest.fixture(params=["sqlite", "postgres"])
def books(request, tmp_path, tag):
    url = f"sqlite:///{tmp_path}/books.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_url").replace("postgresql", "postgresql+psycopg")
    yield (books := Books(url, tag))
    books.engine.dispose()


class Binds:
    """Makes engines and sessionmakers on one driver. SQLite has one driver for both async ones."""

    def __init__(self, driver):
        self.driver, self.engines = driver, []

    def engine(self, url, **options):
        url = sa.make_url(url)
        if self.driver == "sync":
            self.engines.append(sa.create_engine(url, **options))
        else:
            name = "sqlite+aiosqlite" if url.drivername == "sqlite" else f"postgresql+{self.driver}"
            self.engines.append(create_async_engine(url.set(drivername=name), **options))
        return self.engines[-1]

    def sessions(self, engine=None, **options):
        return (sessionmaker if self.driver == "sync" else async_sessionmaker)(engine, **options)

    def of_kind(self, kind, url, **options):
        engine = self.engine(url, **options)
        return engine if kind == "engine" else self.sessions(engine)


@pytest.fixture(params=["sync", "psycopg_async", "asyncpg"])
async def binds(request):
    yield (binds := Binds(request.param))
    for engine in binds.engines:
        if inspect.isawaitable(disposing := engine.dispose()):
            await disposing


@pytest.fixture(params=["engine", "sessionmaker"])
def kind(request):
    return request.param
