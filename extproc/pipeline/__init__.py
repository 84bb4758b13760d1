"""The steps of a request, with no transport. Start at `route.py`."""
