{{- include "prefixroute.check" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
data:
  prefixroute.yaml: |
    {{- include "prefixroute.config" . | nindent 4 }}
  {{- if not (include "prefixroute.behindGateway" .) }}
  {{- with include "prefixroute.envoyAdditions" . }}
  envoy-additions.yaml: |
    {{- trim . | nindent 4 }}
  {{- end }}
  drain.py: |
    {{- .Files.Get "files/drain.py" | trim | nindent 4 }}
  {{- end }}
