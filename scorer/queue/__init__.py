"""Holds requests while their engines are saturated. docs/routing.md explains the decisions."""

from scorer.queue.holding import Queue
from scorer.queue.ticket import Exit, QueueLimits, Ticket

__all__ = ["Exit", "Queue", "QueueLimits", "Ticket"]
