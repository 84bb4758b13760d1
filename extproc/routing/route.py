"""The steps of one request."""

from extproc.config.schema import Config
from extproc.routing.picker import Picker
from extproc.routing.prepare import Preparer
from extproc.routing.request import Incoming
from extproc.routing.routed import Route


class Routing:
    def __init__(self, config: Config, preparer: Preparer, picker: Picker) -> None:
        self._deadline_seconds = config.deadline_seconds
        self._preparer = preparer
        self._picker = picker

    async def route(self, incoming: Incoming) -> Route:
        """Raises `Refused` if no endpoint may take the request. The caller must end the route."""
        prepared = await self._preparer.prepare(incoming.head, incoming.body, self._deadline_seconds)
        # Nothing is awaited between these two, so the next request sees this one's load.
        decision = self._picker.decide(incoming.head, prepared)
        return self._picker.book(incoming, prepared, decision)
