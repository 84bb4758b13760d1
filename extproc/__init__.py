"""The service around the scorer. Its interface is the `prefixroute` command; no name in it is public."""
