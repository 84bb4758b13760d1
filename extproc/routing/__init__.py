"""The steps of one request, free of any transport. Start at `route.py`."""
