"""Renders a chat as the engine does."""
