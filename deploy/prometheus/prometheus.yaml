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
  # One panel shows the engines' own TTFT. These are the fake ones: list your own in their place.
  - job_name: engines
    static_configs:
      - targets: ["vllm-1:8000", "vllm-2:8000", "vllm-3:8000"]
