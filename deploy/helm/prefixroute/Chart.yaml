apiVersion: v2
name: prefixroute
description: Sends each request to the vLLM server that holds its prefix
type: application
version: 0.2.0
appVersion: 0.2.0
# For sidecar containers and the preStop sleep.
kubeVersion: ">=1.30.0-0"
