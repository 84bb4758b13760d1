class ConfigError(Exception):
    """The command cannot go on. The message names the cause and the fix."""


def cannot_listen(key: str, address: str, cause: str | None) -> ConfigError:
    return ConfigError(f"{key}: cannot listen on {address} ({cause}); free that port or choose another")
