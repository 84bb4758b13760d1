"""The endpoints of the pool, and all that the router knows about each."""
