apiVersion: 1
providers:
  - {name: poiformer, type: file, options: {path: /etc/grafana/dashboards}}
