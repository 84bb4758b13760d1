"""Each kind of engine's routes, metrics, wire formats and handshake. No other package tests the kind."""
