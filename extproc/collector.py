"""Keeps the garbage collector's pauses short."""

import gc


def tune_collector() -> None:
    """Call it once all that stays for good is loaded: no later collection walks over that."""
    gc.collect()
    gc.freeze()
    # Above what requests hold at a time, yet few enough objects to walk in about a millisecond.
    gc.set_threshold(2000, 2, 500)
