"""The table of receipts that `transact` makes in PostgreSQL."""

import pytest
import sqlalchemy as sa

from mrtr_state.testing import run
from tests.integration.flow.books import writing

pytestmark = pytest.mark.parametrize("books", ["postgres"], indirect=True)


@pytest.fixture
def sql(books):
    def sql(statement):
        with books.engine.begin() as db:
            result = db.execute(sa.text(statement))
            return result.scalar() if result.returns_rows else None

    return sql


@pytest.fixture
def schema(sql, tag):
    """Its new tables go to everyone, and to a role of its own name, which needs quotes."""
    name = f"Shop {tag}"
    sql(f'CREATE SCHEMA "{name}"')
    sql(f'CREATE ROLE "{name}"')
    sql(f'ALTER DEFAULT PRIVILEGES IN SCHEMA "{name}" GRANT ALL ON TABLES TO PUBLIC, "{name}"')
    return name


def is_open(sql, schema):
    table = f'"{schema}".mrtr_state_receipts'
    return sql(f"SELECT has_table_privilege('{schema}', '{table}', 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE')")


@pytest.mark.parametrize("by", ["search_path", "schema_translate_map"])
async def test_a_new_table_is_closed_to_other_roles(books, binds, sql, schema, by):
    await run(writing(books.engine, books.write), {})  # The default schema has such a table already.
    options = {"schema_translate_map": {None: schema}} if by == "schema_translate_map" else {}
    engine = binds.engine(books.url, execution_options=options)
    if by == "search_path":
        sql(f'CREATE TABLE "{schema}".books (tag text)')
        set_path = f'SET LOCAL search_path TO "{schema}"'
        sa.event.listen(getattr(engine, "sync_engine", engine), "begin", lambda db: db.exec_driver_sql(set_path))
    assert (await run(writing(engine, books.writer_for(engine)), {}), is_open(sql, schema)) == ("SECRET", False)


async def test_a_table_that_a_migration_made_keeps_its_grants(books, sql, schema):
    sql(f'CREATE TABLE "{schema}".mrtr_state_receipts (id VARCHAR(64) PRIMARY KEY, created BIGINT, result BYTEA)')
    await run(writing(books.engine.execution_options(schema_translate_map={None: schema}), books.write), {})
    assert is_open(sql, schema)
