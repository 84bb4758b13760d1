{{- with .Values.engines.selector }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "prefixroute.metadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml . | nindent 6 }}
  targetPorts:
    {{- range $.Values.engines.targetPorts }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "prefixroute.pickerService" $ }}
    port: {number: 9002}
    failureMode: {{ include "prefixroute.failureMode" $ }}
{{- end }}
