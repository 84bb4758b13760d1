"""Defaults that were changed on purpose. CHANGELOG.md gives the upgrade step for each.

Each entry is a key with its released default. A file that states another value must still get that value.
"""

CHANGED_DEFAULTS = {
    # The config file.
    "paths": None,
    "queue.tenant_header": None,
    # The chart's values.
    "gateway.failureMode": "FailOpen",
    "networkPolicy.enabled": False,
    "networkPolicy.clients": [{"podSelector": {}}],
    "networkPolicy.scrapers": [{"podSelector": {}}],
    "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
    "envoy.resources": {"requests": {"cpu": "500m", "memory": "256Mi"}},
}
