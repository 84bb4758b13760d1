"""All that talks to Envoy. No other package imports gRPC."""
