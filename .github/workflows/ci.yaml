name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      full:
        description: Run every test on both transports.
        type: boolean

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: locks/*.txt
      # The installers that scripts/tools uses.
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/micromamba-bin/micromamba
      - run: echo "$RUNNER_TEMP/micromamba-bin" >> "$GITHUB_PATH"
      - run: sudo apt-get update
      - run: .ci/run ${{ inputs.full && '--full' || '' }}

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    env:
      COMPOSE_FILE: deploy/compose.yaml
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker compose up --build --detach
      - run: docker compose run --build --rm e2e
      - name: Grafana has the dashboard, and reads the router's metrics through Prometheus
        shell: bash
        run: |
          ask() { curl --silent --show-error --fail --retry 30 --retry-delay 2 --retry-all-errors "$@"; }
          ask http://127.0.0.1:3000/api/dashboards/uid/prefixroute | jq --exit-status '.dashboard.panels[0].title'
          query='{"refId": "A", "datasource": {"uid": "prometheus"}, "expr": "prefixroute_build_info", "instant": true}'
          for _ in $(seq 30); do
            ask --json "{\"from\": \"now-5m\", \"to\": \"now\", \"queries\": [$query]}" http://127.0.0.1:3000/api/ds/query |
              jq --exit-status '.results.A.frames[0].data.values[1][0] == 1' && exit 0
            sleep 2
          done
          exit 1
      - if: failure()
        run: docker compose logs
