{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "prefixroute.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # The operator adds a target label `endpoint`, which would rename ours to exported_endpoint.
      relabelings:
        - {action: labeldrop, regex: endpoint}
    {{- if not (include "prefixroute.behindGateway" .) }}
    - port: envoy-stats
      path: /stats/prometheus
      interval: {{ .Values.serviceMonitor.interval }}
    {{- end }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- /* `--set` gives a fraction as a string. */}}
  {{- $seconds := printf "%.2f" (float64 (.Values.alerts.ttftSeconds | default 10)) | trimSuffix "0" }}
  {{- $buckets := "0.25 0.5 1.0 1.5 2.0 2.5 3.0 5.0 10.0 20.0 30.0 60.0" }}
  {{- if not (has $seconds (splitList " " $buckets)) }}
    {{- fail (printf "alerts.ttftSeconds must be a bucket of the TTFT histogram: one of %s" $buckets) }}
  {{- end }}
  {{- $rules := .Files.Get "files/alerts.yaml" | replace `{le="10.0"}` (printf "{le=%q}" $seconds) }}
  {{- range $name, $shipped := dict "ttftTarget" 0.99 "successTarget" 0.999 }}
    {{- $target := get $.Values.alerts $name | default $shipped | float64 }}
    {{- if or (lt $target 0.95) (ge $target 1.0) }}
      {{- fail (printf "alerts.%s must be at least 0.95 and below 1, or its budget could not burn fast enough to page" $name) }}
    {{- end }}
    {{- $rules = replace (printf "vector(%v)" $shipped) (printf "vector( %v)" $target) $rules }}
  {{- end }}
  {{- /* The space kept one target from being taken for the other's default. */}}
  {{- $rules | replace "vector( " "vector(" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "prefixroute.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  prefixroute.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
