# Paceline on the CPU, with Prometheus and Grafana. See docs/deploy.md.
name: paceline

services:
  paceline:
    build: {context: ../..}
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
    environment: [HF_TOKEN, PACELINE_API_KEY]
    ports: ["${LISTEN:-127.0.0.1}:8000:8000"]
    volumes: [models:/models]
    # Above --shutdown-timeout, so that a drain is not cut short.
    stop_grace_period: 40s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../chart/monitoring/alerts.yml:/etc/chart/monitoring/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/paceline.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/paceline.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/paceline.yml:ro
      - ../chart/monitoring/dashboard.json:/etc/grafana/dashboards/paceline.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  models:
  prometheus:
  grafana:
