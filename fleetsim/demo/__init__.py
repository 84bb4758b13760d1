"""`prefixroute demo`."""
