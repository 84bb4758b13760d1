"""The two ways in which proxies show a body to the router."""

from fleetsim.stack import full_duplex

MODES = ("buffered", "duplex")


def start_envoys(stack, router):
    return {"buffered": stack.start_envoy(router), "duplex": stack.start_envoy(router, edit=full_duplex)}
