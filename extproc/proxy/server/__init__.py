"""Serves the ext_proc streams over gRPC."""
