"""Measures what a request costs."""
