"""A stand-in for a payment service. Like a real one, it does a request once for each idempotency key."""

import secrets
from typing import Literal

from examples.rig.database import Database
from mrtr_state import NoEffect

db = Database("""
    CREATE TABLE IF NOT EXISTS holds (id TEXT, key TEXT UNIQUE, item TEXT, status TEXT, approved INTEGER);
    CREATE TABLE IF NOT EXISTS charges (key TEXT PRIMARY KEY, hold TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS troubles (kind TEXT);
""")


def place_hold(item: str, *, key: str) -> str:
    """A real hold also expires on its own, because an abandoned flow runs no code."""
    db.run("INSERT OR IGNORE INTO holds VALUES (?, ?, ?, 'held', NULL)", secrets.token_hex(16), key, item)
    return str(db.run("SELECT id FROM holds WHERE key = ?", key)[0][0])


def approve(hold: str, cents: int) -> None:
    db.run("UPDATE holds SET approved = ? WHERE id = ?", cents, hold)


def is_approved(hold: str, cents: int) -> bool:
    return bool(db.run("SELECT 1 FROM holds WHERE id = ? AND approved = ?", hold, cents))


def fail_next_capture(kind: Literal["declines", "times out"]) -> None:
    db.run("INSERT INTO troubles VALUES (?)", kind)


def capture(hold: str, cents: int, *, key: str) -> int:
    """Returns the amount that was charged under this key."""
    troubles = [kind for (kind,) in db.run("DELETE FROM troubles RETURNING kind")]
    if "declines" in troubles:
        raise NoEffect("The card was declined.")
    db.run("INSERT OR IGNORE INTO charges VALUES (?, ?, ?)", key, hold, cents)
    db.run("UPDATE holds SET status = 'captured' WHERE id = ?", hold)
    if "times out" in troubles:
        raise TimeoutError
    return int(db.run("SELECT cents FROM charges WHERE key = ?", key)[0][0])


def release(hold: str) -> None:
    db.run("UPDATE holds SET status = 'released' WHERE id = ? AND status = 'held'", hold)
