"""A stack in which a process that gets no CPU for a few seconds changes no outcome.

As shipped, a router gives up on a request after half a second, and Envoy on a router soon after. That is
right in production, but a busy machine would then fail tests that are about something else.
"""

from extproc.config.schema import Config
from fleetsim import stack

SHIPPED_TIMES = {"deadline_seconds": Config.model_fields["deadline_seconds"].default}
"""With these settings, the router and its Envoys give up exactly as shipped."""
PATIENT_SECONDS = 20


class Stack(stack.Stack):
    def start_router(self, endpoints, wait=True, **settings):
        return super().start_router(endpoints, wait, **{"deadline_seconds": PATIENT_SECONDS, **settings})

    def start_envoy(self, *routers, edit=None, **options):
        def edited(document):
            if not SHIPPED_TIMES.items() <= routers[0].settings.items():
                _wait_longer(document)
            if edit:
                edit(document)

        return super().start_envoy(*routers, edit=edited, **options)


def _wait_longer(document):
    """A process that has ended is still noticed at once, since its port refuses connections."""
    limit = f"{PATIENT_SECONDS}s"
    for cluster in document["static_resources"]["clusters"]:
        cluster["connect_timeout"] = limit
        for check in cluster.get("health_checks", ()):
            check["timeout"] = limit
        for options in cluster.get("typed_extension_protocol_options", {}).values():
            http2 = options.get("explicit_http_config", {}).get("http2_protocol_options", {})
            if "connection_keepalive" in http2:
                http2["connection_keepalive"]["timeout"] = limit
