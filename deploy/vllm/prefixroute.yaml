# Your pool, for compose.vllm.yaml. docs/configuration.md lists every key.
models:
  - name: HuggingFaceTB/SmolLM2-135M-Instruct # as clients send it
endpoints:
  # host.docker.internal is the machine that Docker runs on.
  - address: host.docker.internal:8001
  - address: host.docker.internal:8002
    # vLLM before 0.31 cannot tell its event ports, so name them:
    # events: tcp://host.docker.internal:5558
    # replay: tcp://host.docker.internal:5858
# Envoy answers 404 for everything but the inference APIs.
paths: inference
# Inside the container only: `docker compose -p prefixroute exec router prefixroute status`.
admin: 127.0.0.1:9091
