# An example pool with one prefill engine and three decode engines, for `disaggregation: direct`.
# Change the model, the image and the GPU count, then follow docs/disaggregation.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm, llm-d.ai/role: prefill}
  template:
    metadata:
      labels: {app: vllm, llm-d.ai/role: prefill}
    spec:
      # A Service named vllm would set VLLM_PORT, which vLLM reads as a setting of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.33.0
          args:
            - Qwen/Qwen3-32B
            - --port=8000
            - --enable-prompt-tokens-details
            # With `recompute`, a decoder computes a prompt whose prefiller has died.
            - >-
              --kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer",
              "kv_load_failure_policy": "recompute"}
            # Data-parallel rank r adds r to both ports, so they lie 300 apart.
            - >-
              --kv-events-config={"enable_kv_cache_events": true,
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5857"}
          env:
            # The default is localhost, which no other pod can reach.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Its default, 5600, lies among the event ports of the network policy.
            - {name: VLLM_NIXL_SIDE_CHANNEL_PORT, value: "6200"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # Loading the weights may take many minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # The router stops picking a pod that is terminating. This gives its open responses time to end.
          lifecycle:
            preStop:
              sleep: {seconds: 300}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-decode
spec:
  replicas: 3
  selector:
    matchLabels: {app: vllm, llm-d.ai/role: decode}
  template:
    metadata:
      labels: {app: vllm, llm-d.ai/role: decode}
    spec:
      # A Service named vllm would set VLLM_PORT, which vLLM reads as a setting of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.33.0
          args:
            - Qwen/Qwen3-32B
            - --port=8000
            - --enable-prompt-tokens-details
            # With `recompute`, a decoder computes a prompt whose prefiller has died.
            - >-
              --kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer",
              "kv_load_failure_policy": "recompute"}
            # Data-parallel rank r adds r to both ports, so they lie 300 apart.
            - >-
              --kv-events-config={"enable_kv_cache_events": true,
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5857"}
          env:
            # The default is localhost, which no other pod can reach.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Its default, 5600, lies among the event ports of the network policy.
            - {name: VLLM_NIXL_SIDE_CHANNEL_PORT, value: "6200"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # Loading the weights may take many minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # The router stops picking a pod that is terminating. This gives its open responses time to end.
          lifecycle:
            preStop:
              sleep: {seconds: 300}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
  labels: {app: vllm}
spec:
  clusterIP: None
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The event and replay ports carry every prompt's token ids, and the HTTP port has routes that no key guards.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    # The engines transfer KV among themselves, on ports that UCX chooses.
    - from:
        - podSelector:
            matchLabels: {app: vllm}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: prefixroute}
      ports:
        - {port: 8000}
        # Each range has room for 256 ranks.
        - {port: 5557, endPort: 5812}
        - {port: 5857, endPort: 6112}
    # Prometheus reads /metrics on the HTTP port. Behind a gateway, add the gateway's pods here too.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports:
        - {port: 8000}
