mode: envoy
replicas: 471
image: {repository: my-image, tag: my-tag, pullPolicy: Always}
imagePullSecrets: [{name: my-pull-secret}]
config:
  models: [{name: my-model, tokenizer: /tokenizer/my-tokenizer}]
  max_index_blocks: 20000000
  max_waiting: 472
engines:
  namespace: my-namespace
  service: my-engines
  port: 4700
  eventsPort: 4701
  replayPort: 4711
  ranks: 47
  apiKey: {secretName: my-api-secret, key: my-api-key}
tokenizer:
  hubToken: {secretName: my-hub-secret, key: my-hub-key}
  volume: {persistentVolumeClaim: {claimName: my-claim}}
envoy:
  image: my-envoy
  concurrency: 473
  accessLog: true
  resources: {requests: {cpu: 474}}
service: {type: LoadBalancer, port: 4780, annotations: {a: my-service-annotation}}
shutdown: {delaySeconds: 475, drainSeconds: 476}
resources: {requests: {cpu: 477}}
serviceAccount: {create: true, name: my-account, annotations: {a: my-account-annotation}}
disruptionBudget: {enabled: true, maxUnavailable: 478}
networkPolicy:
  enabled: true
  clients: [{podSelector: {matchLabels: {app: my-clients}}}]
  scrapers: [{podSelector: {matchLabels: {app: my-scrapers}}}]
  egress: [{ports: [{port: 4743}]}]
serviceMonitor: {enabled: true, interval: my-interval, labels: {a: my-monitor-label}}
alerts: {enabled: true, labels: {a: my-alerts-label}}
dashboard: {enabled: true, labels: {a: my-dashboard-label}}
fullnameOverride: my-name
env: [{name: A, value: my-variable}]
podAnnotations: {a: my-pod-annotation}
podLabels: {a: my-pod-label}
podSecurityContext: {runAsUser: 479}
nodeSelector: {a: my-node}
tolerations: [{key: my-taint, operator: Exists}]
affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: my-affinity}]}}
topologySpreadConstraints: [{maxSkew: 1, topologyKey: my-spread, whenUnsatisfiable: ScheduleAnyway}]
priorityClassName: my-priority
