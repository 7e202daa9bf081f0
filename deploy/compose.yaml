# A whole cluster on one machine. See docs/deployment.md.
#
#   docker compose up --detach --wait
#   docker compose exec gateway tidegate token
name: tidegate

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  # Taken from the environment, where they are set.
  args: [RUST_IMAGE, RUNTIME_IMAGE, BINARIES]

x-environment: &environment
  TIDEGATE_TOKEN_FILE: /run/tidegate/token

x-role: &role
  <<: *service
  image: ${TIDEGATE_IMAGE:-tidegate:local}
  pull_policy: never
  environment: *environment
  volumes: [token:/run/tidegate:ro]
  depends_on:
    token: {condition: service_completed_successfully}
  # Longer than a role takes to finish its calls and tasks.
  stop_grace_period: 60s

x-journal: &journal
  <<: *role
  command: serve journal --peers journal-1:7400,journal-2:7400,journal-3:7400

x-manager: &manager
  <<: *role
  command: serve resource-manager --journal journal-1:7400,journal-2:7400,journal-3:7400

services:
  # Runs before the others, and ends. It stores TIDEGATE_TOKEN, or makes a token if there is none yet.
  token:
    <<: *service
    image: ${TIDEGATE_IMAGE:-tidegate:local}
    pull_policy: never
    build: *build
    restart: "no"
    network_mode: none
    healthcheck: {disable: true}
    environment:
      <<: *environment
      GIVEN: ${TIDEGATE_TOKEN:-}
    volumes: [token:/run/tidegate]
    entrypoint: [tini, --, sh, -ec]
    command:
      - |
        cd /run/tidegate
        umask 077
        if [ -n "$$GIVEN" ]; then printf '%s\n' "$$GIVEN" >given && mv given token; fi
        exec tidegate token init

  gateway:
    <<: *role
    hostname: gateway
    command: >-
      serve gateway
      --backend backend:50051
      --journal journal-1:7400,journal-2:7400,journal-3:7400
      --resource-manager manager-1:7400,manager-2:7400
    ports: ["${TIDEGATE_PUBLISH:-127.0.0.1:7400}:7400"]

  journal-1:
    <<: *journal
    hostname: journal-1
    volumes: [token:/run/tidegate:ro, journal-1:/var/lib/tidegate]
  journal-2:
    <<: *journal
    hostname: journal-2
    volumes: [token:/run/tidegate:ro, journal-2:/var/lib/tidegate]
  journal-3:
    <<: *journal
    hostname: journal-3
    volumes: [token:/run/tidegate:ro, journal-3:/var/lib/tidegate]

  manager-1:
    <<: *manager
    hostname: manager-1
  manager-2:
    <<: *manager
    hostname: manager-2

  executor:
    <<: *role
    entrypoint: [tini, --, claim-data-dir, tidegate]
    command: >-
      serve task-executor
      --resource-manager manager-1:7400,manager-2:7400
      --gateway gateway:7400
      --run-as tidegate-task
    # Root only to start tasks as a user who cannot read the token.
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
    read_only: false
    volumes: [token:/run/tidegate:ro, executors:/var/lib/tidegate]
    deploy: {replicas: 2}

  # An echo service to try things on. Put yours in its place.
  backend:
    <<: *service
    image: ${TIDEGATE_IMAGE:-tidegate:local}-example-backend
    pull_policy: never
    build: {<<: *build, target: example-backend}

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    ports: ["${PROMETHEUS_PUBLISH:-127.0.0.1:9090}:9090"]

volumes:
  token:
  journal-1:
  journal-2:
  journal-3:
  executors:
  prometheus:
