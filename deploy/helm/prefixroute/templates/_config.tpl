{{- define "prefixroute.config" -}}
{{- $engines := .Values.engines -}}
{{- $standby := include "prefixroute.standby" . -}}
{{- $host := include "prefixroute.anyHost" . -}}
{{- $behindGateway := not (empty (include "prefixroute.behindGateway" .)) -}}
grpc: "{{ if or $behindGateway $standby }}{{ $host }}{{ else }}127.0.0.1{{ end }}:9002"
{{- if eq (toString .Values.gateway.provider) "gke" }}
grpc_health: "{{ $host }}:9003"
{{- end }}
metrics: "{{ $host }}:9090"
{{- /* In envoy mode the preStop hook has done the waiting. */}}
grace_seconds: {{ ternary (int .Values.shutdown.drainSeconds) 1 $behindGateway }}
{{- if include "prefixroute.tlsSecret" . }}
tls: {cert: /tls/tls.crt, key: /tls/tls.key}
{{- end }}
{{- if $standby }}
lease:
  name: {{ include "prefixroute.name" . | quote }}
  {{- with include "prefixroute.deciderService" . }}
  service: {{ . | quote }}
  {{- end }}
  {{- /* The shipped Envoy notices a new holder within a health check. A gateway has to be told. */}}
  handover_seconds: {{ ternary (int .Values.shutdown.delaySeconds) 1 $behindGateway }}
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
{{- $config := deepCopy .Values.config }}
{{- /* These gateways run no timer while the router holds a request. GKE's limit is not known. */}}
{{- if has .Values.gateway.provider (list "istio" "envoy-ai-gateway" "agentgateway") }}
  {{- $queue := ternary $config.queue dict (hasKey $config "queue") }}
  {{- if not (kindIs "map" $queue) }}
    {{- $queue = dict "enabled" $queue }}
  {{- end }}
  {{- if not (hasKey $queue "proxy_hold_seconds") }}
    {{- $_ := set $queue "proxy_hold_seconds" 60 }}
  {{- end }}
  {{- $_ := set $config "queue" $queue }}
{{- end }}
{{ toYaml $config }}
{{- end -}}

{{- /* Leaves out the switches that a running router follows, so that throwing one restarts no pod. */ -}}
{{- define "prefixroute.configChecksum" -}}
{{- $config := omit (include "prefixroute.config" . | fromYaml) "shadow" "ejection" "send_token_ids" "rewrites" "endpoints" -}}
{{- $queue := ternary $config.queue dict (kindIs "map" $config.queue) -}}
{{- $_ := set $config "queue" (omit $queue "enabled") -}}
{{- list $config (include "prefixroute.envoyAdditions" .) | toJson | sha256sum -}}
{{- end -}}
