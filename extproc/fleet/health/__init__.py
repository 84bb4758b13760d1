"""Judges whether each rank can serve, and whether its KV events arrive. Start at `machine.py`."""
