# The gateway alone, in front of your service. It keeps no data and needs no token.
#
#   SERVICE_IMAGE=my-service docker compose --file compose.gateway.yaml up
name: tidegate-gateway

services:
  gateway:
    image: ${TIDEGATE_IMAGE:-tidegate:local}
    pull_policy: never
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: serve gateway --backend service:${SERVICE_PORT:-50051}
    ports: ["${TIDEGATE_PUBLISH:-127.0.0.1:7400}:7400"]
    restart: unless-stopped
    stop_grace_period: 60s

  service:
    image: ${SERVICE_IMAGE:?set it to the image of your gRPC service}
    restart: unless-stopped
