"""Finds out which endpoints are in the pool."""
