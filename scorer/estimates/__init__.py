"""What is probably cached, where events cannot tell. Nothing here enters the index."""
