# Has the Prometheus Operator scrape the engines of vllm.yaml, for the dashboard's TTFT panel.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  endpoints:
    - {port: http, interval: 15s}
