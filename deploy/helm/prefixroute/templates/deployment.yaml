{{- $withEnvoy := not (include "prefixroute.behindGateway" .) -}}
{{- $standby := include "prefixroute.standby" . -}}
{{- $delay := int .Values.shutdown.delaySeconds -}}
{{- $drain := int .Values.shutdown.drainSeconds -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "prefixroute.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # Lets proxies learn of a new pod before an old one goes.
  minReadySeconds: {{ $delay }}
  selector:
    matchLabels:
      {{- include "prefixroute.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge dict (.Values.podLabels | default dict) (include "prefixroute.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "prefixroute.configChecksum" . | quote }}
        kubectl.kubernetes.io/default-container: router
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "prefixroute.serviceAccount" . }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $delay $drain 10 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- if or $withEnvoy .Values.extraInitContainers }}
      initContainers:
      {{- end }}
        {{- with .Values.extraInitContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if $withEnvoy }}
        - name: envoy-config
          {{- include "prefixroute.image" . | nindent 10 }}
          command: [sh, -c, 'prefixroute envoy-config "$@" > /envoy/envoy.yaml', sh]
          args:
            - --config=/config/prefixroute.yaml
            - --listen={{ include "prefixroute.anyHost" . }}:8080
            - --envoy-admin=127.0.0.1:9901
            - --envoy-stats={{ include "prefixroute.anyHost" . }}:9902
            {{- if .Values.envoy.additionsSecretName }}
            - --add=/additions/envoy-additions.yaml
            {{- else if include "prefixroute.envoyAdditions" . }}
            - --add=/config/envoy-additions.yaml
            {{- end }}
            {{- if $standby }}
            # The holder of the Lease comes first. The pod's own router decides while there is none.
            - --standby
            - --router={{ include "prefixroute.name" . }}-routers.{{ .Release.Namespace }}.svc:9002
            - --router=127.0.0.1:9002
            {{- end }}
            {{- if .Values.envoy.accessLog }}
            - --access-log
            {{- end }}
          {{- with .Values.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          resources:
            {{- include "prefixroute.routerResources" . | nindent 12 }}
          {{- include "prefixroute.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: envoy, mountPath: /envoy}
            {{- if .Values.envoy.additionsSecretName }}
            - {name: additions, mountPath: /additions, readOnly: true}
            {{- end }}
        # As a sidecar, Envoy starts before the router, and gets no SIGTERM until the router has ended.
        - name: envoy
          restartPolicy: Always
          image: {{ .Values.envoy.image | quote }}
          args:
            - --config-path
            - /envoy/envoy.yaml
            - --config-yaml
            - {{ include "prefixroute.envoyOverload" . | fromYaml | toJson | quote }}
            - --concurrency
            - {{ .Values.envoy.concurrency | quote }}
            - --drain-strategy
            - immediate
            - --disable-hot-restart
            - --log-level
            - warn
            # While the router is down, Envoy would warn ten times a second, and once for each request.
            - --component-log-level
            - config:error,ext_proc:error
          ports:
            - {name: http, containerPort: 8080}
            - {name: envoy-stats, containerPort: 9902}
          startupProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 2
          resources:
            {{- include "prefixroute.envoyResources" . | nindent 12 }}
          {{- include "prefixroute.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: envoy, mountPath: /envoy, readOnly: true}
            {{- with .Values.envoy.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      {{- end }}
      containers:
        - name: router
          {{- include "prefixroute.image" . | nindent 10 }}
          command: [prefixroute, serve, --config=/config/prefixroute.yaml]
          env:
            - {name: HF_HOME, value: /tmp/hub}
            {{- if $standby }}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- end }}
            {{- if .Values.tokenizer.hubToken.secretName }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ .Values.tokenizer.hubToken.secretName | quote }}, key: {{ .Values.tokenizer.hubToken.key | quote }}}
            {{- end }}
            {{- if .Values.engines.apiKey.secretName }}
            # The kubelet refreshes a mounted Secret, but never a variable or a subPath.
            - {name: PREFIXROUTE_API_KEY_FILE, value: {{ printf "/keys/%s" .Values.engines.apiKey.key | quote }}}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 9090}
            {{- if or (not $withEnvoy) $standby }}
            - {name: grpc, containerPort: 9002}
            {{- end }}
            {{- if eq (toString .Values.gateway.provider) "gke" }}
            - {name: grpc-health, containerPort: 9003}
            {{- end }}
            {{- with .Values.engines.eventsListenPort }}
            - {name: events, containerPort: {{ . }}}
            {{- end }}
          # No port is open until the tokenizers are downloaded.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # A pod is ready once the engines are listed and their events replayed. After that, neither probe
          # depends on the engines or on the API server. A standby is ready too, so that a rollout can end.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          # A frozen router cannot drain, and a gateway's requests wait for it. So it is killed within 15 s.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
            terminationGracePeriodSeconds: 1
          {{- /* Behind a gateway, a router with a Lease gives it up first, and then waits out the delay itself. */}}
          {{- if or $withEnvoy (not $standby) }}
          lifecycle:
            preStop:
              {{- if $withEnvoy }}
              exec:
                command:
                  - python
                  - /config/drain.py
                  - "127.0.0.1:9901"
                  - "{{ ternary "[::1]" "127.0.0.1" .Values.ipv6 }}:9090"
                  - "{{ $delay }}"
                  - "{{ $drain }}"
              {{- else }}
              sleep: {seconds: {{ $delay }}}
              {{- end }}
          {{- end }}
          resources:
            {{- include "prefixroute.routerResources" . | nindent 12 }}
          {{- include "prefixroute.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tokenizer.volume }}
            - {name: tokenizer, mountPath: /tokenizer, readOnly: true}
            {{- end }}
            {{- if .Values.engines.apiKey.secretName }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- if include "prefixroute.tlsSecret" . }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "prefixroute.name" . }}}
        - {name: tmp, emptyDir: {}}
        {{- if $withEnvoy }}
        - {name: envoy, emptyDir: {}}
        {{- end }}
        {{- with .Values.tokenizer.volume }}
        - name: tokenizer
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- if .Values.engines.apiKey.secretName }}
        - name: keys
          secret:
            secretName: {{ .Values.engines.apiKey.secretName | quote }}
            items: [{key: {{ .Values.engines.apiKey.key | quote }}, path: {{ .Values.engines.apiKey.key | quote }}}]
        {{- end }}
        {{- with include "prefixroute.tlsSecret" . }}
        - name: tls
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- with .Values.envoy.additionsSecretName }}
        - name: additions
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "prefixroute.selector" . | nindent 14 }}
        {{- end }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with $value }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
