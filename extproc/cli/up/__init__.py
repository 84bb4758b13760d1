"""`prefixroute up`: runs the router and Envoy together."""
