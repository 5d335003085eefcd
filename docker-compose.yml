# The server on a GPU, with Prometheus and Grafana. See docs/deploy.md.
name: lookup

x-server: &server
  build:
    context: .
    target: gpu
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  # The port is published on loopback, which the server can't tell. This turns on its check against DNS rebinding.
  command: [serve, --allowed-host, "${LOOKUP_ALLOWED_HOST:-localhost}"]
  env_file:
    - path: .env
      required: false
  environment:
    LOOKUP_MODEL: ${LOOKUP_MODEL:-}
    LOOKUP_API_KEY: ${LOOKUP_API_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}
    # Inside the container. The other services count on these, whatever .env says.
    LOOKUP_HOST: 0.0.0.0
    LOOKUP_PORT: 8000
  volumes:
    - cache:/cache
  init: true
  restart: unless-stopped
  stop_grace_period: 35s # The server drains for up to 25.

services:
  lookup:
    <<: *server
    ports:
      - 127.0.0.1:8000:8000
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  lookup-2:
    <<: *server
    profiles: [replicas]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }

  router:
    profiles: [replicas]
    build:
      context: .
      target: router
    command: [--worker-urls, "http://lookup:8000", "http://lookup-2:8000"]
    environment:
      LOOKUP_API_KEY: ${LOOKUP_API_KEY:-}
    ports:
      - 127.0.0.1:8080:8000
    depends_on:
      lookup: { condition: service_healthy }
      lookup-2: { condition: service_healthy }
    init: true
    restart: unless-stopped
    stop_grace_period: 35s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      # There are no accounts, so no password. Whoever reaches the port can look, and change nothing.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/serving.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
