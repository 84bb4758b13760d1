"""What the router learns from requests beside routing them: misses, the trace and shadow mode."""
