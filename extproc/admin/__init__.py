"""The HTTP ports for operators: metrics, health, `explain` and `status`."""
