# docker compose up --wait --scale worker=3
# docs/deploy.md lists the variables and the GPU profile, and docs/operate.md the other.
name: inferfleet

# API keys would be worth nothing beside open brokers. Choose a password of letters and digits that begins with a letter.
x-keys-need-a-password:
  - ${INFERFLEET_INFER_KEYS:+${NATS_FLEET_PASSWORD:?with API keys the brokers need a password too}}
  - ${INFERFLEET_MANAGE_KEYS:+${NATS_FLEET_PASSWORD:?with API keys the brokers need a password too}}

# Files, since the host's process list would show a flag. An empty password asks for none.
configs:
  nats:
    content: |
      # The usual limit follows the free space, and NATS would leave out streams that were made when there was more.
      jetstream { store_dir: "/data", max_file_store: 1024TB, sync_interval: "1s" }
      http: "127.0.0.1:8222"
      authorization { user: "${NATS_FLEET_PASSWORD:+fleet}", password: "${NATS_FLEET_PASSWORD:-}" }
  redis:
    content: |
      requirepass "${NATS_FLEET_PASSWORD:-}"

x-service: &service
  init: true
  restart: unless-stopped

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 120s

# Takes a port, a path, and a text that the page must hold. The image has no curl.
x-probe: &probe |
  import http.client, sys
  port, path, text = sys.argv[1:]
  connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=4)
  connection.request("GET", path)
  response = connection.getresponse()
  page = response.read().decode()
  if response.status != 200 or text not in page:
      sys.exit(f"{path}: status {response.status}; wanted 200 and {text!r} in: {page[:200]}")

x-role: &role
  <<: *service
  build:
    context: .
    args: { EXTRA: "cpu,s3${INFERFLEET_MODEL:+,hub}" }
  # A role drains for up to 30 s.
  stop_grace_period: 40s
  environment: &fleet
    INFERFLEET_NATS_URL: nats://nats:4222
    INFERFLEET_NATS_USER: ${NATS_FLEET_PASSWORD:+fleet}
    INFERFLEET_NATS_PASSWORD: &password ${NATS_FLEET_PASSWORD:-}
    INFERFLEET_REDIS_URL: redis://redis:6379
    INFERFLEET_REDIS_PASSWORD: *password
    INFERFLEET_METRICS_PORT: "8002"
  depends_on: &brokers
    nats: { condition: service_healthy }
    redis: { condition: service_healthy }

x-role-with-models: &role-with-models
  <<: *role
  environment:
    <<: *fleet
    # What --model takes, one on each line.
    INFERFLEET_MODEL: ${INFERFLEET_MODEL:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - type: bind
      source: ${INFERFLEET_MODEL_REPOSITORY:-./examples/models}
      target: /models
      read_only: true
      bind: { create_host_path: false }
    # Downloads and exports.
    - cache:/home/inferfleet/.cache
  healthcheck:
    <<: *health
    # A role reports a queue's depth only while its event loop runs and it reaches NATS.
    test: [CMD, python, -c, *probe, "8002", /metrics, "nv_inference_pending_request_count{"]

services:
  nats:
    <<: *service
    # The default variant has no wget for the health check.
    image: nats:2.12-alpine
    command: [nats-server, --config, /etc/nats.conf, --addr, 0.0.0.0, --port, "4222"]
    configs: [{ source: nats, target: /etc/nats.conf }]
    # Keep the address. deploy/nats/compose.yml opens it to producers, each with a password of its own.
    ports: ["127.0.0.1:${INFERFLEET_NATS_PORT:-4222}:4222"]
    volumes: ["nats:/data"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  redis:
    <<: *service
    image: redis:7-alpine
    command: [redis-server, /etc/redis.conf, --bind, 0.0.0.0, --port, "6379", --dir, /data, --appendonly, "yes"]
    configs: [{ source: redis, target: /etc/redis.conf }]
    environment: { REDISCLI_AUTH: *password }
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, --user, default, -p, "6379", ping]

  gateway:
    <<: *role
    command: [gateway, --http-port, "8000", --grpc-port, "8001"]
    environment:
      <<: *fleet
      INFERFLEET_GATEWAY_PROCESSES: ${INFERFLEET_GATEWAY_PROCESSES:-}
      INFERFLEET_INFER_KEYS: ${INFERFLEET_INFER_KEYS:-}
      INFERFLEET_MANAGE_KEYS: ${INFERFLEET_MANAGE_KEYS:-}
      # It is published on loopback, where any site's page could reach it under a name of that site's.
      INFERFLEET_ALLOWED_HOSTS: gateway,${INFERFLEET_ALLOWED_HOSTS:-}
    ports: ["127.0.0.1:${INFERFLEET_HTTP_PORT:-8000}:8000", "127.0.0.1:${INFERFLEET_GRPC_PORT:-8001}:8001"]
    depends_on:
      <<: *brokers
      # For the order of stopping: callers get their answers before the workers go.
      worker: { condition: service_started }
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *probe, "8000", /v2/health/ready, ""]

  scheduler:
    <<: *role-with-models
    command: [scheduler, --model-repository, /models]
    ports: ["127.0.0.1:${INFERFLEET_METRICS_PORT:-8002}:8002"]

  worker:
    <<: *role-with-models
    command: [worker, --model-repository, /models]

  gpu-worker:
    <<: *role-with-models
    profiles: [gpu]
    build:
      context: .
      args: { EXTRA: "gpu,tensorrt,torch,s3${INFERFLEET_MODEL:+,hub-gpu}" }
    command: [worker, --model-repository, /models]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/inferfleet/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:${INFERFLEET_PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./deploy/monitoring:/etc/inferfleet:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    ports: ["127.0.0.1:${INFERFLEET_GRAFANA_PORT:-3000}:3000"]
    volumes: ["./deploy/monitoring/grafana:/etc/grafana/provisioning:ro"]
    environment:
      # Anyone on this host may look. Nobody can log in, so the default password opens nothing.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/inferfleet.json
      # Each of these would call another host.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    depends_on:
      prometheus: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  cache:
  prometheus:
  nats:
  redis:
