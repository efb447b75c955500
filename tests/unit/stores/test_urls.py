"""URLs as people paste them. None of these tests connects."""

import pytest

from mrtr_state.stores import PostgresStore
from mrtr_state.stores.url_parts import faulty_part
from mrtr_state.stores.urls import open_store

PG, REDIS = "postgresql://ann:hunter2@127.0.0.1", "redis://:hunter2@127.0.0.1"


def refusal(url, opener=open_store):
    with pytest.raises(ValueError) as raised:
        opener(url)
    return str(raised.value)


@pytest.mark.parametrize(
    ("url", "part"),
    [
        (f'"{PG}/db"', "text before its scheme"),
        (f"DATABASE_URL={PG}/db", "text before its scheme"),
        (f"psql '{PG}/db'", "text before its scheme"),
        (f"PGPASSWORD=hunter2 psql {PG}/db", "text before its scheme"),
        (f"redis-cli -u {REDIS}", "text before its scheme"),
        ("jdbc:postgresql://127.0.0.1/db?password=hunter2", 'scheme "jdbc:postgresql"'),
        ("prisma+postgres://127.0.0.1/?api_key=hunter2", 'scheme "prisma+postgres"'),
        ("redis+sentinel://:hunter2@127.0.0.1", 'scheme "redis+sentinel"'),
        ("host=127.0.0.1 password=hunter2", "no scheme"),
        ("/var/lib/state.db", "no scheme"),
        ("memory://x", "text after memory://"),
        ("sqlite://state.db", "too few slashes"),
        ("sqlite+aiosqlite:///state.db?timeout=5", "SQLite takes none"),
        (f"{PG}:port/db", "its host or port"),
        (f"{PG}/100%", "its database"),
        (f"{PG}/db?pgbouncer=true&sslaccept=strict", 'its option "sslaccept"'),
        (f"{PG}/db?schema=billing", 'its option "schema"'),
        (f"{PG}/db?sslmode=no-verify", 'its option "sslmode"'),
        (f"{PG}/db?ssl=1", 'its option "ssl"'),
        (f"{PG}/db?options=-c search_path=billing", 'its option "options"'),
        (f"{PG}/db?detect_rollback=never", 'its option "detect_rollback"'),
        ("postgresql+psycopg://ann:hunter2@/db?host=127.0.0.1:1&host=127.0.0.1:2", 'its option "host"'),
        (f"{REDIS}:port", "its host or port"),
        (f"{REDIS}/cache", "its database"),
        (f"{REDIS}/0?replicas=1&family=0", 'its option "family"'),
        (f"{REDIS}?replicas=one", 'its option "replicas"'),
    ],
)
def test_a_url_that_cannot_work_is_refused_by_its_part(url, part):
    text = refusal(url)
    assert (part in text, "hunter2" in text) == (True, False), text


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
@pytest.mark.parametrize(
    "rest",
    [
        "ann:hunter2/hunter2@127.0.0.1/0",
        "ann:1234/hunter2@127.0.0.1/0",
        "ann:1234/x?hunter2=1&y@127.0.0.1/0",
        "ann:x@y/hunter2@127.0.0.1/0",
        "ann:x@y?hunter2=z@127.0.0.1/0",
        "127.0.0.1/0?password=x&hunter2=y",
    ],
)
def test_no_piece_of_an_unencoded_password_is_repeated(scheme, rest):
    assert "hunter2" not in refusal(f"{scheme}://{rest}")


def test_a_password_with_a_bare_percent_sign_is_named():
    assert "its user or password" in refusal("postgresql://ann:100%@127.0.0.1/db")


def test_a_store_names_a_scheme_that_is_not_its_own():
    assert "its scheme" in refusal("mysql://127.0.0.1/db", PostgresStore)


def test_a_url_with_no_faulty_part_is_blamed_as_a_whole():
    assert faulty_part(f"{PG}/db?sslmode=require", str, (ValueError,)) == "its form"
