# An example pool of SGLang engines for the chart. Change the model, the image and the GPU count, then:
#
#   kubectl apply -f deploy/engines/sglang.yaml
#   helm install prefixroute deploy/helm/prefixroute --set engines.service=sglang --set config.engine=sglang ...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 2
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang}
    spec:
      # A Service named sglang would set SGLANG_PORT, which SGLang reads as a setting of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: sglang
          image: lmsysorg/sglang:v1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-32B
            - --host=0.0.0.0
            - --port=30000
            - --enable-cache-report
            - --enable-metrics
            # Data-parallel rank r adds r to both ports, so they lie 300 apart.
            - >-
              --kv-events-config={"publisher": "zmq",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5857"}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # Loading the weights may take many minutes. /health generates a token, so it is too slow for a probe.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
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
  name: sglang
  labels: {app: sglang}
spec:
  clusterIP: None
  selector: {app: sglang}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
# The event and replay ports carry every prompt's token ids, and SGLang opens a further port on every interface.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sglang
spec:
  podSelector:
    matchLabels: {app: sglang}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: prefixroute}
      ports:
        - {port: 30000}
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
        - {port: 30000}
