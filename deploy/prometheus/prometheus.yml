global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gateway
    metrics_path: /_tidegate/metrics
    static_configs:
      - targets: [gateway:7400]
  - job_name: journal
    metrics_path: /_tidegate/metrics
    static_configs:
      - targets: [journal-1:7400, journal-2:7400, journal-3:7400]
  - job_name: manager
    metrics_path: /_tidegate/metrics
    static_configs:
      - targets: [manager-1:7400, manager-2:7400]
  # The service's name has the address of each replica, so this follows `--scale`.
  - job_name: executor
    metrics_path: /_tidegate/metrics
    dns_sd_configs:
      - {names: [executor], type: A, port: 7400, refresh_interval: 10s}
