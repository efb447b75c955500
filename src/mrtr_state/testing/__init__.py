"""Aids for the tests of your handlers and stores. They need no test framework and no server."""

from .caller import Caller
from .contract import check_store
from .crashing import crashes
from .player import run

__all__ = ["Caller", "check_store", "crashes", "run"]
