"""Turns a booked plan into the answer for the proxy. The config chooses one dispatcher at start-up."""
