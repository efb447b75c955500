"""The SQLite file in which an example keeps its business data."""

import os
import sqlite3
from contextlib import closing
from typing import Any


class Database:
    """The file is `EXAMPLE_DB`, by default `example.db`."""

    def __init__(self, schema: str) -> None:
        self._schema = schema

    def run(self, statement: str, *values: object) -> list[Any]:
        with closing(sqlite3.connect(os.environ.get("EXAMPLE_DB", "example.db"), timeout=30)) as db, db:
            db.executescript(self._schema)
            return db.execute(statement, values).fetchall()
