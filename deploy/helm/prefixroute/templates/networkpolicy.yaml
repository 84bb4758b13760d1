{{- /* A mistake in the other values is reported ahead of an unknown gateway. */}}
{{- include "prefixroute.check" . }}
{{- $policy := .Values.networkPolicy }}
{{- $isStrict := eq (toString $policy.enabled) "true" }}
{{- $behindGateway := include "prefixroute.behindGateway" . }}
{{- $standby := include "prefixroute.standby" . }}
{{- $callsReplicas := and $standby (not $behindGateway) }}
{{- if or $isStrict (and (ne (toString $policy.enabled) "false") (or $behindGateway $standby)) }}
{{- $replicas := list (dict "podSelector" (dict "matchLabels" (include "prefixroute.selector" . | fromYaml))) | toJson }}
{{- $engines := printf "[{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %q}}}]" (include "prefixroute.enginesNamespace" .) }}
{{- $neighbours := list (dict "podSelector" dict) }}
{{- $egress := and $isStrict $policy.egress }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "prefixroute.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $egress }}, Egress{{ end }}]
  ingress:
    {{- if $isStrict }}
    - ports: [{port: {{ ternary 8080 9002 (empty $behindGateway) }}}]
      from: {{ $policy.clients | default $neighbours | toJson }}
    - ports: [{port: 9090}{{ if not $behindGateway }}, {port: 9902}{{ end }}]
      from: {{ $policy.scrapers | default $neighbours | toJson }}
    {{- if eq (toString .Values.gateway.provider) "gke" }}
    # Google's health checks come from outside the cluster. This port tells nothing but health.
    - ports: [{port: 9003}]
    {{- end }}
    {{- with .Values.engines.eventsListenPort }}
    - ports: [{port: {{ . }}}]
      from: {{ $engines }}
    {{- end }}
    {{- else }}
    # Every port but gRPC stays open. Some network plugins ignore endPort, so the chart's ports are also named.
    - ports:
        - {port: 1, endPort: 9001}
        - {port: 9003, endPort: 65535}
        - {protocol: UDP}
        {{- range list 8080 9003 9090 9902 .Values.engines.eventsListenPort | compact }}
        - {port: {{ . }}}
        {{- end }}
    {{- if $behindGateway }}
    - ports: [{port: 9002}]
      from: {{ with $policy.clients }}{{ toJson . }}{{ else }}{{ include "prefixroute.gatewayPods" . }}{{ end }}
    {{- end }}
    {{- end }}
    {{- if $callsReplicas }}
    - ports: [{port: 9002}]
      from: {{ $replicas }}
    {{- end }}
  {{- with $egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: {{ $engines }}
    {{- if $callsReplicas }}
    - to: {{ $replicas }}
    {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
