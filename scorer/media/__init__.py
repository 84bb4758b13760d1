"""Images, sounds and videos: what an engine turns them into, learned from its events."""
