"""The settings, and how they are read from a file."""

MAX_RANKS = 256
