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
      # The next job builds the images.
      - run: .ci/run --ignore=tests/deploy/test_docker.py ${{ inputs.full && '--full' || '' }}

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 25
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: locks/*.txt
      - run: scripts/setup .venv dev
      # The test skips where no engine answers, and here that would hide a fault.
      - run: docker info
      - run: .venv/bin/pytest -v tests/deploy/test_docker.py
