"""The adapters that hide an engine's routes, metrics and wire formats from the rest of the router."""
