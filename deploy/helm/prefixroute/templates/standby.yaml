{{- if include "prefixroute.standby" . }}
{{- $name := include "prefixroute.name" . }}
{{- $decider := include "prefixroute.deciderService" . }}
{{- if $decider }}
# It has no selector. The holder of the Lease writes its own address into the Service's EndpointSlice.
apiVersion: v1
kind: Service
metadata:
  name: {{ $decider }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
spec:
  ports:
    - {name: grpc, port: 9002, appProtocol: http2}
{{- else if not (include "prefixroute.behindGateway" .) }}
# Each pod's Envoy finds all routers here. Its health checks then tell it which one decides.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-routers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A pod that is draining its own Envoy may still hold the Lease.
  publishNotReadyAddresses: true
  selector:
    {{- include "prefixroute.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc}
{{- end }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, create, update]
  {{- with $decider }}
  - apiGroups: [""]
    resources: [services]
    resourceNames: [{{ . }}]
    verbs: [get]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [{{ . }}]
    # Some clusters let only those who may delete an object name its owner.
    verbs: [create, patch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "prefixroute.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects:
  - kind: ServiceAccount
    name: {{ include "prefixroute.serviceAccount" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
{{- end }}
