"""Picks a prefill and a decode engine, and splits only when that pays. docs/splitting.md has the rule."""

from scorer.split.costs import SplitCosts, WayCost
from scorer.split.splitter import Legs, Roles, Splitter, legs_of

__all__ = ["Legs", "Roles", "SplitCosts", "Splitter", "WayCost", "legs_of"]
