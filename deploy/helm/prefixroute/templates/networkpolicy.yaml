{{- if .Values.networkPolicy.enabled }}
{{- $callsReplicas := and .Values.standby (not (include "prefixroute.behindGateway" .)) }}
{{- $replicas := list (dict "podSelector" (dict "matchLabels" (include "prefixroute.selector" . | fromYaml))) | toJson }}
{{- $engines := printf "[{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %q}}}]" (include "prefixroute.enginesNamespace" .) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "prefixroute.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: {{ ternary 8080 9002 (empty (include "prefixroute.behindGateway" .)) }}}]
      from:
        {{- toYaml .Values.networkPolicy.clients | nindent 8 }}
    - ports: [{port: 9090}{{ if not (include "prefixroute.behindGateway" .) }}, {port: 9902}{{ end }}]
      from:
        {{- toYaml .Values.networkPolicy.scrapers | nindent 8 }}
    {{- if $callsReplicas }}
    - ports: [{port: 9002}]
      from: {{ $replicas }}
    {{- end }}
    {{- if eq (toString .Values.gateway.provider) "gke" }}
    # Google's health checks come from outside the cluster. This port tells nothing but health.
    - ports: [{port: 9003}]
    {{- end }}
    {{- with .Values.engines.eventsListenPort }}
    - ports: [{port: {{ . }}}]
      from: {{ $engines }}
    {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: {{ $engines }}
    {{- if $callsReplicas }}
    - to: {{ $replicas }}
    {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
