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
{{- $istio := .Values.gateway.istio }}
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
    # A frozen router fails these pings or the TLS handshake, and is then ejected until its pod has been replaced.
    connectionPool:
      tcp: {connectTimeout: 2s}
      {{- if $istio.pings }}
      http:
        http2KeepAlive: {interval: 1s, timeout: 2s}
      {{- end }}
    outlierDetection:
      consecutive5xxErrors: 0
      splitExternalLocalOriginErrors: true
      consecutiveLocalOriginFailures: 3
      interval: 1s
      baseEjectionTime: 20s
      # The only router is never ejected.
      maxEjectionPercent: 50
    # With outlier detection, Istio would otherwise call only the routers of the gateway's own zone.
    loadBalancer:
      localityLbSetting: {enabled: false}
{{- end }}
{{- with $istio.routes }}
{{- /* The chart cannot see the mode of a pool that it did not make. */}}
{{- $failureMode := ternary $.Values.gateway.failureMode (include "prefixroute.failureMode" $) (empty $.Values.engines.selector) | toString }}
---
# Sends a request to another router if the first has frozen or died without answering. Istio has no field for
# this, and a patch replaces the route's whole ext_proc setting, so the rest repeats what Istio sets.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: {{ $name }}-{{ $.Release.Namespace }}
  namespace: {{ $istio.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" $ | nindent 4 }}
spec:
  configPatches:
    {{- range . }}
    - applyTo: HTTP_ROUTE
      match:
        context: GATEWAY
        routeConfiguration: {vhost: {route: {name: {{ . | quote }}}}}
      patch:
        operation: MERGE
        value:
          typed_per_filter_config:
            envoy.filters.http.ext_proc:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
              overrides:
                failure_mode_allow: {{ eq $failureMode "FailOpen" }}
                grpc_service:
                  envoy_grpc:
                    cluster_name: "outbound|9002||{{ include "prefixroute.pickerService" $ }}.{{ $.Release.Namespace }}.svc.{{ $istio.clusterDomain }}"
                  retry_policy: {retry_on: "reset,connect-failure", num_retries: 4}
                processing_mode:
                  request_header_mode: SEND
                  request_body_mode: FULL_DUPLEX_STREAMED
                  request_trailer_mode: SEND
                  response_header_mode: SEND
                  response_body_mode: FULL_DUPLEX_STREAMED
                  response_trailer_mode: SEND
    {{- end }}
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
      httpHealthCheck: {requestPath: {{ include "prefixroute.engineHealthPath" . | quote }}, portSpecification: USE_SERVING_PORT}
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
