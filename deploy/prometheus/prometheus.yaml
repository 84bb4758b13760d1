global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: prefixroute
    static_configs:
      - targets: ["router:9090"]
  - job_name: envoy
    metrics_path: /stats/prometheus
    static_configs:
      - targets: ["envoy:9902"]
  # The dashboard's TTFT comes from the engines. These are the fake ones: list your own in their place.
  - job_name: engines
    static_configs:
      - targets: ["vllm-1:8000", "vllm-2:8000", "vllm-3:8000"]
