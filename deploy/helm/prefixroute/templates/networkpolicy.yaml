{{- if .Values.networkPolicy.enabled }}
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
    - ports: [{port: {{ ternary 8080 9002 (eq .Values.mode "envoy") }}}]
      from:
        {{- toYaml .Values.networkPolicy.clients | nindent 8 }}
    - ports: [{port: 9090}]
      from:
        {{- toYaml .Values.networkPolicy.scrapers | nindent 8 }}
    {{- with .Values.engines.eventsListenPort }}
    - ports: [{port: {{ . }}}]
      from: {{ $engines }}
    {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: {{ $engines }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
