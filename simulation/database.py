"""The database of `transact`: SQLite in memory, behind a connection that has faults."""

import asyncio
import contextvars
from typing import Any

import sqlalchemy

from .faults import Faults


class Database:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._loses_the_commit = self._is_cut_off = False
        self.engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.StaticPool)
        self._open = self.engine.raw_connection
        self.engine.raw_connection = self._connect
        self.engine.dialect.do_commit = self._commit

    def lose_the_answer_to_the_commit(self) -> None:
        """The look-up that follows fails too, so the transaction is in doubt."""
        self._loses_the_commit = True

    def _connect(self) -> Any:
        if self._is_cut_off or self._faults.draw("database", "a connection to the database"):
            raise ConnectionError("The database is away.")
        return self._open()

    def _commit(self, connection: Any) -> None:
        connection.commit()
        if self._loses_the_commit:
            self._loses_the_commit, self._is_cut_off = False, True
            asyncio.get_running_loop().call_soon(self._come_back, context=contextvars.Context())
            raise ConnectionError("The database has hung up.")

    def _come_back(self) -> None:
        self._is_cut_off = False
