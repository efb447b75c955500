"""Stand-ins for a bank that takes idempotency keys, and for a mail server that does not."""

import os

from examples.rig.database import Database
from mrtr_state import NoEffect

db = Database("""
CREATE TABLE IF NOT EXISTS payments (id TEXT, key TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS entries (id TEXT);
CREATE TABLE IF NOT EXISTS mails (id TEXT);
""")


def bank_refund(order: str, key: str) -> None:
    if os.environ.get("BANK") == "declines":
        raise NoEffect("The bank declined.")
    db.run("INSERT OR IGNORE INTO payments VALUES (?, ?)", order, key)
    if os.environ.get("BANK") == "pays, then times out":
        raise TimeoutError


def send_mail(order: str) -> None:
    db.run("INSERT INTO mails VALUES (?)", order)


def effects(order: str) -> list[int]:
    """How many payments, entries and mails there really are."""
    return [len(db.run(f"SELECT * FROM {table} WHERE id = ?", order)) for table in ("payments", "entries", "mails")]
