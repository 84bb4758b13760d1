"""Receives KV events over ZMQ, and puts them in order."""
