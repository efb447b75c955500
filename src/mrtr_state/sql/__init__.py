"""An effect and its receipt as one commit, in the user's own database."""

try:
    from .receipts import Autocommits, CommittedApart, NothingCommitted, Work, is_async, is_bind, run, run_async
except ImportError:
    raise ImportError("flow.transact needs the sql extra: install mrtr-state[sql].") from None

__all__ = ["Autocommits", "CommittedApart", "NothingCommitted", "Work", "is_async", "is_bind", "run", "run_async"]
