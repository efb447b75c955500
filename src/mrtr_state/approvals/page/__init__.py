"""The page on which people decide. It holds no rules: those are in `decisions.py`."""
