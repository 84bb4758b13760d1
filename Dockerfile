# Targets: router (the default), fake-vllm and e2e. tests/deploy runs these steps without Docker.
FROM python:3.11-slim-bookworm AS dependencies
WORKDIR /src
COPY locks/router.txt locks/
RUN --mount=type=cache,target=/root/.cache/pip \
    python3 -m venv /opt/prefixroute && \
    /opt/prefixroute/bin/pip install --require-hashes --only-binary :all: -r locks/router.txt


# The project is installed apart from its dependencies, so that a change to it leaves their layer alone.
FROM dependencies AS build
COPY pyproject.toml README.md LICENSE ./
COPY scorer scorer
COPY extproc extproc
COPY fleetsim fleetsim
RUN --mount=type=cache,target=/root/.cache/pip \
    /opt/prefixroute/bin/pip install --no-deps --no-warn-script-location --prefix /src/installed .


FROM python:3.11-slim-bookworm AS e2e
WORKDIR /e2e
COPY locks/dev.txt locks/
# The lock's versions, without its hashes: with them pip would want the whole of it installed.
RUN --mount=type=cache,target=/root/.cache/pip \
    sed -n '/^[a-z]/s/ \\$//p' locks/dev.txt > versions.txt && \
    python3 -m venv /opt/e2e && \
    /opt/e2e/bin/pip install --no-compile --constraint versions.txt openai pytest
COPY --chmod=644 tests/e2e/test_pool.py ./
ENV PATH=/opt/e2e/bin:$PATH
USER 65532:65532
CMD ["pytest", "-v", "-p", "no:cacheprovider", "test_pool.py"]


FROM python:3.11-slim-bookworm AS runtime
RUN useradd --uid 65532 --no-log-init --no-create-home --home-dir /var/cache/prefixroute prefixroute && \
    install -d -o 65532 -g 65532 /var/cache/prefixroute
COPY --from=dependencies /opt/prefixroute /opt/prefixroute
COPY --from=build /src/installed /opt/prefixroute
# Tokenizer files from the hub go to HF_HOME. On a read-only root, mount a volume there.
# The router says once why the hub failed. The hub's client would log each retry twice.
ENV PATH=/opt/prefixroute/bin:$PATH \
    HF_HOME=/var/cache/prefixroute/huggingface \
    HF_HUB_VERBOSITY=error
USER 65532:65532


FROM runtime AS fake-vllm
EXPOSE 8000 5557 5558
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["python3", "-m", "fleetsim.server", "--host", "0.0.0.0", "--port", "8000", "--events-port", "5557", "--replay-port", "5558"]


FROM runtime AS router
EXPOSE 9002 9090
HEALTHCHECK --interval=5s --timeout=5s --start-period=120s \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9090); c.request('GET', '/readyz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["prefixroute"]
CMD ["serve", "--config", "/etc/prefixroute/prefixroute.yaml", "--grpc", "0.0.0.0:9002", "--metrics", "0.0.0.0:9090"]
