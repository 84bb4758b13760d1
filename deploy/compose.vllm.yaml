# Points the stack at real vLLM servers. List them in vllm/prefixroute.yaml, then:
#
#   docker compose -f deploy/compose.yaml -f deploy/compose.vllm.yaml up --build --detach
x-reaches-this-machine: &reaches-this-machine
  extra_hosts: ["host.docker.internal:host-gateway"]
  restart: unless-stopped

services:
  config:
    restart: unless-stopped
    volumes:
      - ./vllm:/from/router:ro

  # If the config is broken, this fails and Envoy keeps its last good file.
  prepare:
    entrypoint:
      - sh
      - -c
      - >-
        prefixroute envoy-config --config /etc/prefixroute/prefixroute.yaml
        --listen 0.0.0.0:8080 --router router:9002 --envoy-admin 127.0.0.1:9901 --envoy-stats 0.0.0.0:9902
        > /var/cache/prefixroute/envoy.new
        && mv /var/cache/prefixroute/envoy.new /var/cache/prefixroute/envoy.yaml
    volumes:
      - router-config:/etc/prefixroute:ro

  envoy:
    <<: *reaches-this-machine
    volumes: !override
      # nocopy, or Docker would fill the new volume from this image, as root, before `prepare` writes to it.
      - files:/etc/envoy:ro,nocopy

  router:
    <<: *reaches-this-machine
    environment: [HF_TOKEN, HF_ENDPOINT, PREFIXROUTE_API_KEY]
    depends_on: !override
      prepare: {condition: service_completed_successfully}

  prometheus: {restart: unless-stopped}
  grafana: {restart: unless-stopped}

  vllm-1: !reset null
  vllm-2: !reset null
  vllm-3: !reset null
  traffic: !reset null
  e2e: !reset null
