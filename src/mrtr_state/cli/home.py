"""The key and the store in `~/.mrtr-state`, by which `wrap` remembers. Nothing is made before it is needed."""

import contextlib
import os
import secrets
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.store import Entry, Store
from ..core.telemetry import log
from ..core.tokens import KeyRing
from ..guard import Guard
from ..stores import MemoryStore, SQLiteStore


def is_wanted() -> bool:
    return not any(os.environ.get(name, "").strip() for name in ("MRTR_STATE_KEYS", "MRTR_STATE_STORE"))


def exists() -> bool:
    folder = _folder()
    return folder is not None and (folder / "key").exists()


def guard(**settings: Any) -> Guard:
    """For a command that shows what others wrote. In memory, it would report that there is nothing."""
    try:
        ring, store = _open()
    except ValueError as error:
        raise ValueError(f"The folder ~/.mrtr-state cannot be used. {error}.") from None
    return Guard(keys=ring, store=store, **settings)  # type: ignore[arg-type]


class Home:
    """For `wrap`: it is opened at first need, and gives way to memory."""

    def guard(self, **settings: Any) -> Guard:
        return Guard(keys=_HomeRing(self), store=_HomeStore(self), **settings)  # type: ignore[arg-type]

    def is_usable(self) -> bool:
        return isinstance(self.opened[1], SQLiteStore)

    @cached_property
    def opened(self) -> tuple[KeyRing, SQLiteStore | MemoryStore]:
        try:
            return _open()
        except ValueError as error:
            log.warning("The folder ~/.mrtr-state cannot be used, so nothing outlives this process. %s.", error)
            return KeyRing(os.urandom(32)), MemoryStore()


def _folder() -> Path | None:
    """By `HOME` alone, which is all that hosts pass on."""
    home = os.environ.get("HOME", "")
    return Path(home, ".mrtr-state") if os.path.isabs(home) else None


def _open() -> tuple[KeyRing, SQLiteStore]:
    if (folder := _folder()) is None:
        raise ValueError("HOME is not set")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise ValueError("It belongs to another user")
        if not os.access(folder, os.W_OK):
            raise ValueError("It cannot be written")
        folder.chmod(0o700)
        return _ring(folder / "key"), SQLiteStore(folder / "state.db")
    except OSError as error:
        raise ValueError(error.strerror) from None


def _ring(path: Path) -> KeyRing:
    """Of two processes that start at once, one makes the link, and both read the same whole file."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    try:
        return KeyRing(path.read_text())
    except ValueError:
        raise ValueError("Its file `key` is damaged. Remove the folder to start anew") from None


class _HomeRing(KeyRing):
    def __init__(self, home: Home) -> None:
        self._home = home

    def encrypt(self, purpose: bytes, plain: bytes) -> bytes:
        return self._home.opened[0].encrypt(purpose, plain)

    def decrypt(self, purpose: bytes, message: bytes) -> bytes:
        return self._home.opened[0].decrypt(purpose, message)


class _HomeStore(Store):
    def __init__(self, home: Home) -> None:
        self._home = home

    async def read(self, id: str) -> Entry | None:
        return await self._home.opened[1].read(id)

    async def swap(self, *args: Any, **kwargs: Any) -> Any:
        return await self._home.opened[1].swap(*args, **kwargs)

    async def aclose(self) -> None:
        if "opened" in vars(self._home):
            await self._home.opened[1].aclose()
