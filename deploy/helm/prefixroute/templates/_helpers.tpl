{{- define "prefixroute.name" -}}
{{- $name := ternary .Release.Name (printf "%s-prefixroute" .Release.Name) (contains "prefixroute" .Release.Name) -}}
{{- /* Leaves room for the longest suffix. */ -}}
{{- .Values.fullnameOverride | default $name | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "prefixroute.selector" -}}
app.kubernetes.io/name: prefixroute
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "prefixroute.labels" -}}
{{ include "prefixroute.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with .Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "prefixroute.metadata" -}}
name: {{ include "prefixroute.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "prefixroute.labels" . | nindent 2 }}
{{- end -}}

{{- define "prefixroute.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "prefixroute.name" .) -}}
{{- end -}}

{{- define "prefixroute.enginesNamespace" -}}
{{- .Values.engines.namespace | default .Release.Namespace -}}
{{- end -}}

{{- define "prefixroute.pool" -}}
{{- if .Values.engines.selector }}{{ include "prefixroute.name" . }}{{ else }}{{ .Values.engines.inferencePool }}{{ end -}}
{{- end -}}

{{- /* Empty in envoy mode. Naming a provider is enough to choose gateway mode. */ -}}
{{- define "prefixroute.behindGateway" -}}
{{- if or (eq .Values.mode "gateway") .Values.gateway.provider }}true{{ end -}}
{{- end -}}

{{- /*
Empty where all replicas decide. `auto` needs the chart's own Role for the Lease, and its network policy for
the gRPC port, which replicas must open to each other.
*/ -}}
{{- define "prefixroute.standby" -}}
{{- if eq (toString .Values.standby) "auto" -}}
  {{- $isGuarded := and .Values.rbac.create (ne (toString .Values.networkPolicy.enabled) "false") -}}
  {{- if and $isGuarded (gt (int .Values.replicas) 1) (not (include "prefixroute.behindGateway" .)) }}true{{ end -}}
{{- else if .Values.standby }}true{{ end -}}
{{- end -}}

{{- define "prefixroute.failureMode" -}}
{{- .Values.gateway.failureMode | default (ternary "FailOpen" "FailClose" (empty (include "prefixroute.harmOfFailingOpen" .))) -}}
{{- end -}}

{{- /* SGLang's /health generates a token, and llm-d's sidecar answers /health itself. */ -}}
{{- define "prefixroute.engineHealthPath" -}}
{{- if .Values.gateway.healthPath }}{{ .Values.gateway.healthPath }}
{{- else if eq (toString .Values.config.engine | lower) "sglang" }}/ready
{{- else if eq (toString .Values.config.disaggregation | lower) "sidecar" }}/ping
{{- else }}/health{{ end -}}
{{- end -}}

{{- /* Empty unless the gateway needs a Service that leads to the holder of the Lease. GKE checks gRPC health. */ -}}
{{- define "prefixroute.deciderService" -}}
{{- if and (include "prefixroute.standby" .) (include "prefixroute.behindGateway" .) (ne (toString .Values.gateway.provider) "gke") -}}
{{- include "prefixroute.name" . }}-decider
{{- end -}}
{{- end -}}

{{- define "prefixroute.pickerService" -}}
{{- include "prefixroute.deciderService" . | default (include "prefixroute.name" .) -}}
{{- end -}}

{{- /* Empty where the gRPC port has no TLS. */ -}}
{{- define "prefixroute.tlsSecret" -}}
{{- if .Values.gateway.tlsSecretName -}}
{{- .Values.gateway.tlsSecretName -}}
{{- else if .Values.gateway.provider -}}
{{- include "prefixroute.name" . }}-tls
{{- end -}}
{{- end -}}

{{- /*
The gateway's pods in any namespace, as NetworkPolicy peers. Istio and agentgateway give them the Gateway API's
label, whatever the GatewayClass is called. Envoy Gateway has labels of its own.
*/ -}}
{{- define "prefixroute.gatewayPods" -}}
{{- $provider := toString .Values.gateway.provider -}}
{{- if has $provider (list "istio" "agentgateway") -}}
[{namespaceSelector: {}, podSelector: {matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]}}]
{{- else if eq $provider "envoy-ai-gateway" -}}
[{namespaceSelector: {}, podSelector: {matchLabels: {app.kubernetes.io/managed-by: envoy-gateway, app.kubernetes.io/component: proxy}}}]
{{- else if eq $provider "gke" -}}
  {{- fail "only the gateway may call the router's gRPC port, and GKE's calls from your region's proxy-only subnet; set networkPolicy.clients[0].ipBlock.cidr to that range, or networkPolicy.enabled: false to let any pod call" -}}
{{- else -}}
  {{- fail "only the gateway may call the router's gRPC port, and its pods are not known; set gateway.provider, or list them in networkPolicy.clients, or set networkPolicy.enabled: false to let any pod call" -}}
{{- end -}}
{{- end -}}

{{- /* The config takes one model in place of a list. */ -}}
{{- define "prefixroute.modelCount" -}}
{{- if kindIs "slice" .Values.config.models }}{{ len .Values.config.models }}{{ else }}1{{ end -}}
{{- end -}}

{{- /* What a gateway would do wrong if it balanced this pool alone. Empty where it may fail open. */ -}}
{{- define "prefixroute.harmOfFailingOpen" -}}
{{- if .Values.config.disaggregation -}}
send clients to prefill pods, and let them name a prefiller
{{- else if and (or .Values.config.rewrites (ne (include "prefixroute.modelCount" .) "1")) (ne (toString .Values.config.engine | lower) "vllm") -}}
let one model answer for another, since only vLLM checks the model's name and config.engine is not vllm
{{- end -}}
{{- end -}}

{{- define "prefixroute.anyHost" -}}
{{- ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
{{- end -}}

{{- define "prefixroute.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- /* The file for `envoy-config --add`. It is empty unless the values add something to Envoy. */ -}}
{{- define "prefixroute.envoyAdditions" -}}
{{- $envoy := .Values.envoy -}}
{{- range $key, $value := dict "http_filters" $envoy.extraFilters "clusters" $envoy.extraClusters "transport_socket" $envoy.transportSocket "tracing" $envoy.tracing -}}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end -}}
{{- end -}}
{{- end -}}

{{- define "prefixroute.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- /* Refuses the mistakes that values.schema.json cannot explain. */ -}}
{{- define "prefixroute.check" -}}
{{- $engines := .Values.engines -}}
{{- if not .Values.image.repository -}}
  {{- fail "image.repository is empty; build the Dockerfile, push the image and name it here" -}}
{{- end -}}
{{- if not .Values.config.models -}}
  {{- fail "config.models is empty; add the model's name as clients send it" -}}
{{- end -}}
{{- range list "grpc" "grpc_health" "metrics" "discovery" "events_listen" "tls" "grace_seconds" "lease" -}}
  {{- if hasKey $.Values.config . -}}
    {{- fail (printf "config.%s is set by the chart; see engines, gateway, standby and shutdown in values.yaml" .) -}}
  {{- end -}}
{{- end -}}
{{- range list "api_key" "admin_token" -}}
  {{- if hasKey $.Values.config . -}}
    {{- fail (printf "config.%s would be stored in a ConfigMap; use engines.apiKey or env with a Secret" .) -}}
  {{- end -}}
{{- end -}}
{{- if ne 1 (len (compact (list $engines.service $engines.inferencePool $engines.selector))) -}}
  {{- fail "set exactly one of engines.service, engines.inferencePool and engines.selector" -}}
{{- end -}}
{{- if include "prefixroute.behindGateway" . -}}
  {{- if $engines.service -}}
    {{- fail "a gateway routes to an InferencePool; set engines.inferencePool or engines.selector, not engines.service" -}}
  {{- end -}}
  {{- if ne (include "prefixroute.enginesNamespace" .) .Release.Namespace -}}
    {{- fail "an InferencePool's picker must be in its namespace; install the chart there" -}}
  {{- end -}}
{{- else if or $engines.selector .Values.gateway.tlsSecretName -}}
  {{- fail "engines.selector and gateway.tlsSecretName need mode: gateway, or gateway.provider" -}}
{{- end -}}
{{- if and .Values.config.shadow (eq (toString .Values.gateway.provider) "envoy-ai-gateway") -}}
  {{- fail "Envoy AI Gateway answers 503 to a request with no pick, and config.shadow makes none; run shadow mode with mode: envoy" -}}
{{- end -}}
{{- with and (include "prefixroute.behindGateway" .) (include "prefixroute.harmOfFailingOpen" .) -}}
  {{- if eq (toString $.Values.gateway.failureMode) "FailOpen" -}}
    {{- fail (printf "a gateway with no router would %s; set gateway.failureMode: FailClose" .) -}}
  {{- end -}}
  {{- /* `helm template` sees no cluster, so it cannot check a pool that exists. */ -}}
  {{- if and $engines.inferencePool ($.Capabilities.APIVersions.Has "inference.networking.k8s.io/v1/InferencePool") -}}
    {{- $pool := lookup "inference.networking.k8s.io/v1" "InferencePool" $.Release.Namespace $engines.inferencePool -}}
    {{- if eq (dig "spec" "endpointPickerRef" "failureMode" "" $pool) "FailOpen" -}}
      {{- fail (printf "a gateway with no router would %s; set spec.endpointPickerRef.failureMode: FailClose in the InferencePool %s" . $engines.inferencePool) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $additions := include "prefixroute.envoyAdditions" . -}}
{{- if and (or $additions .Values.envoy.additionsSecretName) (include "prefixroute.behindGateway" .) -}}
  {{- fail "the chart runs no Envoy behind a gateway, so the filters under envoy would guard nothing; add them to the gateway" -}}
{{- end -}}
{{- if and $additions .Values.envoy.additionsSecretName -}}
  {{- fail "envoy.additionsSecretName replaces extraFilters, extraClusters, transportSocket and tracing; move those into the Secret" -}}
{{- end -}}
{{- range list "name" "instance" "version" "managed-by" "component" -}}
  {{- if hasKey ($.Values.commonLabels | default dict) (printf "app.kubernetes.io/%s" .) -}}
    {{- fail (printf "the chart sets the label app.kubernetes.io/%s; take it out of commonLabels" .) -}}
  {{- end -}}
{{- end -}}
{{- if and $engines.eventsListenPort (gt (int .Values.replicas) 1) -}}
  {{- fail "an engine that connects reaches one replica only; set replicas: 1, or let engines bind and drop engines.eventsListenPort" -}}
{{- end -}}
{{- if and (gt (len $engines.targetPorts) 1) (or $engines.eventsPort $engines.replayPort) -}}
  {{- fail "with several targetPorts each engine has ZMQ ports of its own; drop engines.eventsPort and engines.replayPort" -}}
{{- end -}}
{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) -}}
  {{- fail "serviceAccount.create is false; set serviceAccount.name" -}}
{{- end -}}
{{- end -}}
