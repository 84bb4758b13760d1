# Envoy, the router, three fake vLLM servers with some traffic, Prometheus and Grafana.
#
#   docker compose -f deploy/compose.yaml up --build --detach    # then open http://127.0.0.1:3000
#   docker compose -f deploy/compose.yaml run --build --rm e2e   # its exit code is the verdict
name: prefixroute

# By default Docker keeps a container's whole log.
x-bounded-log: &bounded-log
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-locked-down: &locked-down
  <<: *bounded-log
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-fake-vllm: &fake-vllm
  <<: *locked-down
  build: {context: .., target: fake-vllm}
  command: [--num-blocks, "1536", --prefill-rate, "20000", --step-s, "0.004"]

services:
  # Copies the config files into volumes, and follows their changes. The other services could not read a
  # checkout that was made under a strict umask. This one alone runs as root, and it has no network.
  config:
    <<: *locked-down
    build: {context: .., target: router}
    entrypoint: [python3, /mirror.py, /from, /to, /tmp/ready]
    init: true
    user: "0"
    cap_add: [DAC_OVERRIDE]
    network_mode: none
    volumes:
      - ./mirror.py:/mirror.py:ro
      - ./demo:/from/router:ro
      - ./prometheus:/from/prometheus:ro
      - ./grafana/provisioning/datasources:/from/datasources:ro
      - ./grafana/provisioning/dashboards:/from/providers:ro
      - ./grafana/dashboards:/from/dashboards:ro
      - router-config:/to/router
      - prometheus-config:/to/prometheus
      - grafana-datasources:/to/datasources
      - grafana-providers:/to/providers
      - grafana-dashboards:/to/dashboards
    healthcheck: {test: [CMD, test, -e, /tmp/ready], interval: 2s}

  envoy:
    <<: *bounded-log
    image: envoyproxy/envoy:v1.40.2
    command:
      - envoy
      - --config-path
      - /etc/envoy/envoy.yaml
      - --disable-hot-restart
      - --log-level
      - warn
      # While the router is down, Envoy would warn ten times a second, and once for each request.
      - --component-log-level
      - config:error,ext_proc:error
    volumes:
      # nocopy, or Docker would first fill the new volume from this image.
      - router-config:/etc/envoy:ro,nocopy
    ports: ["127.0.0.1:${ENVOY_PORT:-8080}:8080"]
    depends_on:
      router: {condition: service_healthy}

  router:
    <<: *locked-down
    build: {context: .., target: router}
    volumes:
      - router-config:/etc/prefixroute:ro
      - files:/var/cache/prefixroute
    stop_grace_period: 30s
    depends_on:
      prepare: {condition: service_completed_successfully}
      vllm-1: {condition: service_healthy}
      vllm-2: {condition: service_healthy}
      vllm-3: {condition: service_healthy}

  # Writes the fake servers' tokenizer for the router, so that no model is downloaded.
  prepare:
    <<: *locked-down
    build: {context: .., target: router}
    entrypoint: [python3, -m, fleetsim.tiny_model, /var/cache/prefixroute/tiny]
    volumes:
      - files:/var/cache/prefixroute
    healthcheck: {disable: true}
    depends_on:
      config: {condition: service_healthy}

  vllm-1: *fake-vllm
  vllm-2: *fake-vllm
  vllm-3: *fake-vllm

  traffic:
    <<: *locked-down
    build: {context: .., target: fake-vllm}
    entrypoint: [python3, /etc/prefixroute/traffic.py, "http://envoy:8080"]
    init: true
    volumes:
      - router-config:/etc/prefixroute:ro
    healthcheck: {disable: true}
    depends_on: [envoy]

  prometheus:
    <<: *bounded-log
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - prometheus-config:/etc/prometheus:ro,nocopy
      - prometheus:/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    depends_on:
      config: {condition: service_healthy}

  grafana:
    <<: *bounded-log
    image: grafana/grafana:13.2.3
    environment:
      # Anyone who reaches the port may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/prefixroute.json
    volumes:
      - grafana-datasources:/etc/grafana/provisioning/datasources:ro,nocopy
      - grafana-providers:/etc/grafana/provisioning/dashboards:ro,nocopy
      - grafana-dashboards:/etc/grafana/dashboards:ro,nocopy
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]

  e2e:
    <<: *locked-down
    profiles: [e2e]
    build: {context: .., target: e2e}
    # The admin port listens on the router's loopback only.
    network_mode: service:router
    environment:
      E2E_ENVOY_URL: http://envoy:8080
      E2E_ADMIN_URL: http://127.0.0.1:9091
    depends_on: [envoy]

volumes:
  files:
  prometheus:
  router-config:
  prometheus-config:
  grafana-datasources:
  grafana-providers:
  grafana-dashboards:
