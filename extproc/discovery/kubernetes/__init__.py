"""Discovery through the Kubernetes API. It needs the `kubernetes` extra."""
