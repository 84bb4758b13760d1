"""Measures the index alone."""
