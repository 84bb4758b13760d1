apiVersion: 1
providers:
  - name: prefixroute
    type: file
    options:
      path: /etc/grafana/dashboards
