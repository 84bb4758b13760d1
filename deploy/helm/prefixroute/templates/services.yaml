apiVersion: v1
kind: Service
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "prefixroute.selector" . | nindent 4 }}
  ports:
    {{- if not (include "prefixroute.behindGateway" .) }}
    - {name: http, port: {{ .Values.service.port }}, targetPort: 8080, appProtocol: http}
    {{- else }}
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
    {{- end }}
    {{- with .Values.engines.eventsListenPort }}
    - {name: events, port: {{ . }}, targetPort: events}
    {{- end }}
---
# The metrics have a Service of their own, so that a load balancer does not publish them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "prefixroute.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "prefixroute.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
    {{- if not (include "prefixroute.behindGateway" .) }}
    {{- /* A port of a sidecar cannot be found by its name on older clusters. */}}
    - {name: envoy-stats, port: 9902, targetPort: 9902}
    {{- end }}
