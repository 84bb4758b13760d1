standby: true
image: {repository: my-image, digest: "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"}
config: {models: [my-model], paths: inference}
engines: {service: my-engines}
envoy:
  extraFilters: [{name: my-filter}]
  extraClusters: [{name: my-cluster}]
  transportSocket: {name: my-socket}
  tracing: {provider: {name: my-tracer}}
  extraVolumeMounts: [{name: my-volume, mountPath: /my-envoy-mount}]
commonLabels: {a: my-common-label}
envFrom: [{secretRef: {name: my-environment}}]
extraVolumes: [{name: my-volume, emptyDir: {}}]
extraVolumeMounts: [{name: my-volume, mountPath: /my-router-mount}]
extraContainers: [{name: my-sidecar, image: my-sidecar-image}]
extraInitContainers: [{name: my-init, image: my-init-image}]
