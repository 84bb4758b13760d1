"""`prefixroute simulate`: routing policies in virtual time."""
