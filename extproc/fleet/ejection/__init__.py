"""Keeps requests away from engines that cannot answer them. Start at `ejector.py`."""
