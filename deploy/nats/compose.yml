# Opens NATS to producers on other hosts, each with a password and the rights of permissions.conf:
#
#   docker compose -f docker-compose.yml -f deploy/nats/compose.yml up --wait
#
# It does not start without the passwords. Put them in .env, beside docker-compose.yml. It needs Compose 2.24.4.
configs:
  nats:
    content: |
      jetstream { store_dir: "/data", max_file_store: 1024TB, sync_interval: "1s" }
      http: "127.0.0.1:8222"
      include "inferfleet/permissions.conf"

services:
  nats:
    ports: !override ["${INFERFLEET_NATS_PORT:-4222}:4222"]
    volumes: ["./deploy/nats:/etc/inferfleet:ro"]
    environment:
      NATS_FLEET_PASSWORD: ${NATS_FLEET_PASSWORD:?choose a password for the fleet}
      NATS_ALICE_PASSWORD: ${NATS_ALICE_PASSWORD:?choose a password for this producer}
      NATS_BOB_PASSWORD: ${NATS_BOB_PASSWORD:?choose a password for this producer}
