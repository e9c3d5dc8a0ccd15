global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  # The alerts and the dashboard select on this name.
  - job_name: gradserve
    static_configs:
      - targets: ["gradserve:9464"]
