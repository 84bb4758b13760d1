{{- define "prefixroute.config" -}}
{{- $engines := .Values.engines -}}
{{- $host := include "prefixroute.anyHost" . -}}
grpc: "{{ ternary $host "127.0.0.1" (eq .Values.mode "gateway") }}:9002"
metrics: "{{ $host }}:9090"
{{- /* In envoy mode the preStop hook has done the waiting. */}}
grace_seconds: {{ ternary (int .Values.shutdown.drainSeconds) 1 (eq .Values.mode "gateway") }}
{{- if .Values.gateway.tlsSecretName }}
tls: {cert: /tls/tls.crt, key: /tls/tls.key}
{{- end }}
{{- with $engines.eventsListenPort }}
events_listen: "tcp://{{ $host }}:{{ . }}"
{{- end }}
discovery:
  kubernetes:
    namespace: {{ include "prefixroute.enginesNamespace" . | quote }}
    {{- if $engines.service }}
    service: {{ $engines.service | quote }}
    {{- with $engines.port }}
    port: {{ . | quote }}
    {{- end }}
    {{- else }}
    inference_pool: {{ include "prefixroute.pool" . | quote }}
    {{- end }}
  {{- with $engines.eventsPort }}
  events_port: {{ . }}
  {{- end }}
  {{- with $engines.replayPort }}
  replay_port: {{ . }}
  {{- end }}
  {{- with $engines.ranks }}
  ranks: {{ . }}
  {{- end }}
{{ toYaml .Values.config }}
{{- end -}}
