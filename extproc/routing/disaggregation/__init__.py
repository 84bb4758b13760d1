"""Splits a request between a prefill engine and a decode engine. Start at `dispatch.py`."""
