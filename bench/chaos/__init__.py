"""Measures what faults do to requests."""
