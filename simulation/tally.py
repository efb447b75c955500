"""How often each cell of the table of moves, and each outcome, was reached. The table has no public form."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from mrtr_state.core.ledger import moves

_TABLE, _COLUMNS = moves._MOVES, moves._COLUMNS

OUT_OF_REACH = {
    ("missing", "answer"): "no record has no ticket",
    ("missing", "resend"): "no record has no answers",
    ("missing", "retry"): "no record has no arguments",
    ("unreadable", "answer"): "its ticket cannot be read",
    ("unreadable", "resend"): "its answers cannot be read",
    ("unreadable", "retry"): "its arguments cannot be read",
    ("dead, may go on", "expired"): "an expired token takes nothing over",
    **{
        (row, "answer"): "only an open record has a ticket"
        for row in ("running", "dead", "dead, may go on", "ended", "freed", "freed, doubtful")
    },
}
"""The cells that no request can get to, and why."""


@contextlib.contextmanager
def counting_cells() -> Iterator[Counter[tuple[str, str]]]:
    counts: Counter[tuple[str, str]] = Counter()

    class Row(tuple[Any, ...]):
        name: str

        def __getitem__(self, column: Any) -> Any:
            counts[self.name, _COLUMNS[column]] += 1
            return super().__getitem__(column)

    rows = {name: Row(row) for name, row in _TABLE.items()}
    for name, row in rows.items():
        row.name = name
    with patch.dict(_TABLE, rows):
        yield counts


def holes(cells: Counter[tuple[str, str]]) -> list[tuple[str, str]]:
    every = [(row, column) for row in _TABLE for column in _COLUMNS]
    return [cell for cell in every if not cells[cell] and cell not in OUT_OF_REACH]


def table(cells: Counter[tuple[str, str]]) -> str:
    lines = [" " * 16 + "".join(f"{column:>17}" for column in _COLUMNS)]
    for row in _TABLE:
        counts = [cells[row, column] or ("-" if (row, column) in OUT_OF_REACH else "HOLE") for column in _COLUMNS]
        lines.append(f"{row:16}" + "".join(f"{count:>17}" for count in counts))
    return "\n".join(lines)
