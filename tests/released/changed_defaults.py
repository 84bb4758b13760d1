"""Defaults that were changed on purpose. CHANGELOG.md gives the upgrade step for each.

Each entry is a key with its released default. A file that states another value must still get that value.
"""

CHANGED_DEFAULTS = {
    # The config file.
    "paths": None,
    "queue.tenant_header": None,
    # The chart's values.
    "standby": False,
    "config.grpc": "127.0.0.1:9002",  # It follows from `standby`.
    "gateway.failureMode": "FailOpen",
    "networkPolicy.enabled": False,
    "networkPolicy.clients": [{"podSelector": {}}],
}

# These values files do not tell who the gateway is, so the default network policy needs this flag.
_NAME_THE_GATEWAY = "--set=networkPolicy.clients[0].ipBlock.cidr=192.0.2.0/24"
UPGRADE_FLAGS = {"own-pool-and-account.yaml": [_NAME_THE_GATEWAY], "provider.yaml": [_NAME_THE_GATEWAY]}
