"""Reads the request bodies of each API."""
