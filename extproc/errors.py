class ConfigError(Exception):
    """The command cannot go on. The message names the cause and the fix."""
