# Envoy, the router, three fake vLLM servers with some traffic, Prometheus and Grafana.
#
#   docker compose -f deploy/compose.yaml up --build --detach    # then open http://127.0.0.1:3000
#   docker compose -f deploy/compose.yaml run --build --rm e2e   # its exit code is the verdict
name: prefixroute

x-locked-down: &locked-down
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-fake-vllm: &fake-vllm
  <<: *locked-down
  build: {context: .., target: fake-vllm}
  command: [--num-blocks, "1536", --prefill-rate, "20000", --step-s, "0.004"]

services:
  envoy:
    image: envoyproxy/envoy:v1.40.2
    command: [envoy, --config-path, /etc/envoy/envoy.yaml, --disable-hot-restart, --log-level, warn]
    volumes:
      - ./demo/envoy.yaml:/etc/envoy/envoy.yaml:ro
    ports: ["127.0.0.1:${ENVOY_PORT:-8080}:8080"]
    depends_on:
      router: {condition: service_healthy}

  router:
    <<: *locked-down
    build: {context: .., target: router}
    volumes:
      # The folder, not the file: an editor replaces the file, and the router follows changes.
      - ./demo:/etc/prefixroute:ro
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

  vllm-1: *fake-vllm
  vllm-2: *fake-vllm
  vllm-3: *fake-vllm

  traffic:
    <<: *locked-down
    build: {context: .., target: fake-vllm}
    entrypoint: [python3, /etc/prefixroute/traffic.py, "http://envoy:8080"]
    init: true
    volumes:
      - ./demo:/etc/prefixroute:ro
    healthcheck: {disable: true}
    depends_on: [envoy]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      # Anyone who reaches the port may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/prefixroute.json
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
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
