"""What each tenant's requests got, since the start and lately. The config bounds the number of rows."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable

from extproc.config.schema import Config

# The steps are small, so that a quantile between two bounds is within a few percent.
TTFT_BUCKETS = (
    *(0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75),
    *(1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5, 10, 12.5, 15, 20, 25, 30, 40, 50, 60, 90, 120, 300, math.inf),
)
RECENT_MINUTES = 5

Labels = tuple[str, ...]
Row = defaultdict[Hashable, float]
"""Sums by name. A number is a position in `TTFT_BUCKETS`, and a pair is a name with a label."""
Rows = defaultdict[Labels, Row]


def _rows() -> Rows:
    return defaultdict(lambda: defaultdict(float))


def merged(tables: Iterable[Rows], by: Callable[[Labels], Labels] = tuple) -> Rows:
    rows = _rows()
    for table in tables:
        for labels, row in table.items():
            sums = rows[by(labels)]
            for name, value in row.items():
                sums[name] += value
    return rows


class TenantCounts:
    """A request adds to the present minute alone. The rest is done when someone asks."""

    def __init__(self, config: Config) -> None:
        self.names = frozenset(config.tenants)
        self.refused_at: dict[str, float] = {}
        """When a request was last refused for each reason."""
        self.minutes = deque([_rows()], RECENT_MINUTES)
        """Each has rows by model, tenant and priority."""
        self._priorities = {each: str(each) for each in (0, *config.queue.objectives.values())}
        self._earlier = _rows()
        self._turned_at = -math.inf

    def row(self, model: str, tenant: str, priority: int) -> Row:
        label = self._priorities.get(priority) or ("high" if priority > 0 else "low")
        return self.minutes[-1][model, tenant if tenant in self.names else "other", label]

    def turn(self, now: float) -> None:
        if now - self._turned_at >= 60:
            self._turned_at, self._earlier = now, self.totals()
            self.minutes.append(_rows())

    def totals(self) -> Rows:
        rows = merged((self._earlier, self.minutes[-1]))
        # Endpoints come and go, so only the recent minutes have sums by endpoint.
        for row in rows.values():
            for name in [each for each in row if isinstance(each, tuple) and each[0] == "endpoint"]:
                del row[name]
        return rows
