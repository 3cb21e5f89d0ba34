global:
  scrape_interval: 10s
  evaluation_interval: 30s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: poiformer
    dns_sd_configs: # one address for each replica
      - {names: [worker, worker-gpu], type: A, port: 9464, refresh_interval: 10s}
