"""Straight-line handlers: `@interactive` and `Flow`."""
