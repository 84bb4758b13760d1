# envoy: each pod is a router with its own Envoy, and clients call the Service.
# gateway: routers alone, as the endpoint picker of an InferencePool.
# Setting gateway.provider chooses gateway mode too.
mode: envoy
replicas: 2
# true: one replica decides, and the others stand by with warm indexes. false: all decide.
# auto: true for several replicas in envoy mode, unless rbac.create or networkPolicy.enabled is false.
standby: auto

image:
  # Build the repository's Dockerfile, and push it where your cluster can pull it.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  # Such as sha256:0123... It pins the image, whatever the tag points at.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The router's config file. `models` is needed. The chart sets the addresses, discovery and grace_seconds.
# A change restarts the pods, but for shadow, ejection and queue.enabled, which running routers follow.
config:
  models: []
  # - name: Qwen/Qwen3-32B
  # Split requests between pods with the label llm-d.ai/role: direct, or sidecar for llm-d's sidecar.
  # See docs/disaggregation.md.
  # disaggregation: direct
  # That sidecar serves TLS, with a certificate of its own making.
  # endpoint_tls: {verify: false}
  log_format: json

# The vLLM pods. Give one of service, inferencePool and selector.
engines:
  # Default: the release's namespace.
  namespace: ""
  service: ""
  # The name of the Service's port, or the pods' port number. Default: the only one, or `http`.
  port: ""
  # The name of an existing InferencePool.
  inferencePool: ""
  # In gateway mode, the chart makes an InferencePool of the pods with these labels. It has the name of
  # the release's Service.
  selector: {}
  targetPorts: [8000]
  # The ZMQ ports of --kv-events-config, such as 5557 and 5857. With 0 the router asks each engine,
  # which needs vLLM 0.31.
  eventsPort: 0
  replayPort: 0
  # Data-parallel ranks behind each HTTP port. With 0 the router asks each engine.
  ranks: 0
  # A port on the Service, for engines that connect to the router. It needs replicas: 1.
  eventsListenPort: 0
  # A Secret with the engines' --api-key, or several, one on each line. The router follows its changes.
  apiKey: {secretName: "", key: api-key}

tokenizer:
  # A Secret with a Hugging Face token, for gated models.
  hubToken: {secretName: "", key: HF_TOKEN}
  # Any volume source, mounted at /tokenizer. Name the folder in config.models[].tokenizer.
  volume: {}
  # persistentVolumeClaim: {claimName: models}

envoy:
  image: envoyproxy/envoy:distroless-v1.40.2
  concurrency: 2
  accessLog: false
  # HTTP filters that run ahead of the router's, such as authentication. docs/security.md has examples.
  extraFilters: []
  # Clusters that those filters call.
  extraClusters: []
  # The listener's transport socket, for client TLS. Mount its files with extraVolumeMounts below.
  transportSocket: {}
  # The connection manager's `tracing`. Put its collector under extraClusters.
  tracing: {}
  # The four values above are stored in a ConfigMap. If they would hold keys, put them in a Secret
  # instead, under envoy-additions.yaml. Envoy reads it when its pod starts.
  additionsSecretName: ""
  extraVolumeMounts: []
  # Default memory limit: 4Gi, or twice the request if that is more.
  resources:
    requests: {cpu: 500m, memory: 256Mi}

gateway:
  # istio, envoy-ai-gateway, agentgateway or gke. It brings TLS with a generated certificate, and the
  # policies that the gateway needs. See docs/kubernetes.md.
  provider: ""
  # For gke: the longest that a response may take. Other gateways take this from the route.
  timeoutSeconds: 3600
  # For gke: where it checks the engines. Default: /ready if config.engine is sglang, and otherwise /health.
  healthPath: ""
  istio:
    # HTTP/2 pings, by which the gateway notices a frozen router. Turn them off before Istio 1.31.
    pings: true
    # On these routes, a request that a frozen or dead router has not answered goes to another router.
    # Each is a rule's name, or else NAMESPACE.HTTPROUTE.INDEX, such as llm.chat.0.
    routes: []
    # The gateway's namespace, for that EnvoyFilter. Default: the release's.
    namespace: ""
    clusterDomain: cluster.local
  # What the gateway does while no router answers, for the chart's own InferencePool: FailOpen or FailClose.
  # Default: FailOpen, unless that could give a wrong answer. See docs/kubernetes.md.
  failureMode: ""
  # A kubernetes.io/tls Secret of your own, in place of the generated certificate.
  tlsSecretName: ""

service:
  type: ClusterIP
  # The port that clients call in envoy mode. In gateway mode the port is 9002.
  port: 80
  annotations: {}

# Listen on IPv6 addresses.
ipv6: false

shutdown:
  # How long a pod that was told to stop still takes new requests, while the cluster learns of it.
  delaySeconds: 5
  # How long it then waits for open requests. Set it above your longest response.
  drainSeconds: 300

# A router uses one core. Its memory grows with the fleet's cached blocks.
# Default memory limit: enough for the config's bounds (7Gi for one model), or twice the request if that is more.
resources:
  requests: {cpu: "1", memory: 1Gi}

serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  # auto: guard the gRPC port where other pods could reach it, and leave the other ports open.
  # true: guard every port. false: no policy. See docs/kubernetes.md.
  enabled: auto
  # Who may send requests, as NetworkPolicy peers: clients, or in gateway mode the gateway.
  # Default: with auto, the pods of gateway.provider. With true, the pods of the release's namespace.
  # clients: [{ipBlock: {cidr: 192.0.2.0/24}}]
  # The next two need enabled: true.
  scrapers: [{podSelector: {}}]
  # With any rule here, all other egress is closed, but for DNS and the engines' namespace.
  # Allow the API server, and the hub unless the tokenizer is on a volume.
  egress: []

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
# The rules cover every pool that Prometheus scrapes, so enable them in one release.
alerts:
  enabled: false
  labels: {}
  # This share of first tokens should come within these seconds: 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 5, 10, 20, 30 or 60.
  ttftTarget: 0.99
  ttftSeconds: 10
  # This share of requests should not fail.
  successTarget: 0.999
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

fullnameOverride: ""
# Labels for every object.
commonLabels: {}
# The router's environment.
env: []
envFrom: []
extraVolumes: []
# Mounts for the router's container.
extraVolumeMounts: []
extraContainers: []
# These run before the chart's own.
extraInitContainers: []
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {}
tolerations: []
affinity: {}
# Default: spread the pods over nodes, where possible.
topologySpreadConstraints: []
priorityClassName: ""
