# An example config. envoy.yaml beside it is the output of
#   prefixroute envoy-config --config envoy/prefixroute.yaml --listen 127.0.0.1:8080
grpc: 127.0.0.1:9002
paths: inference
models:
  - name: HuggingFaceTB/SmolLM2-135M-Instruct
endpoints:
  - address: 127.0.0.1:8001
  - address: 127.0.0.1:8002
    events: tcp://127.0.0.1:5558
    replay: tcp://127.0.0.1:5858
