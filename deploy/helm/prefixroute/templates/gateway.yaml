{{- $name := include "prefixroute.name" . }}
{{- $provider := .Values.gateway.provider | default "" }}
{{- if and $provider (not .Values.gateway.tlsSecretName) }}
{{- $secret := include "prefixroute.tlsSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
type: kubernetes.io/tls
data:
  {{- /* An upgrade keeps the certificate. `helm template` makes a new one, which the routers reload. */}}
  {{- with (lookup "v1" "Secret" .Release.Namespace $secret).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $host := printf "%s.%s.svc" (include "prefixroute.pickerService" .) .Release.Namespace }}
  {{- $certificate := genSelfSignedCert $name nil (list $host) 3650 }}
  tls.crt: {{ $certificate.Cert | b64enc }}
  tls.key: {{ $certificate.Key | b64enc }}
  {{- end }}
{{- end }}
{{- if eq $provider "istio" }}
{{- /* With standby, a pool may still name the Service of all replicas. */}}
{{- range list $name (include "prefixroute.pickerService" .) | uniq }}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" $ | nindent 4 }}
spec:
  # Istio reads a short name as a Service in the rule's namespace.
  host: {{ . }}
  trafficPolicy:
    tls: {mode: SIMPLE, insecureSkipVerify: true}
{{- end }}
{{- end }}
{{- if eq $provider "gke" }}
{{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" (include "prefixroute.pool" .) }}
---
# GKE would check the engines at /, where vLLM answers 404.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata:
  name: {{ $name }}-engines
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    checkIntervalSec: 2
    timeoutSec: 2
    config:
      type: HTTP
      httpHealthCheck: {requestPath: /health, portSpecification: USE_SERVING_PORT}
---
# The check is frequent because, with standby, it is how GKE learns which replica decides.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
spec:
  targetRef: {group: "", kind: Service, name: {{ $name }}}
  default:
    checkIntervalSec: 1
    timeoutSec: 1
    healthyThreshold: 1
    config:
      type: GRPC
      grpcHealthCheck: {portSpecification: USE_FIXED_PORT, port: 9003}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    timeoutSec: {{ .Values.gateway.timeoutSeconds | default 3600 | int }}
{{- end }}
