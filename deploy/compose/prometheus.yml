global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [../chart/monitoring/alerts.yml]

scrape_configs:
  - job_name: paceline
    static_configs:
      - targets: ["paceline:8000"]
