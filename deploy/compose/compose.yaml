# A server, its workers and their dashboards on one machine. docs/deploy.md is the manual.
name: hone

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:mode=1777"]
  logging:
    driver: local

x-server-image: &server-image
  build:
    context: ../..
    target: server

x-after-secrets: &after-secrets
  secrets:
    condition: service_completed_successfully

x-worker: &worker
  <<: *confined
  restart: unless-stopped
  # Longer than HONE_STOP_SECONDS. Through depends_on, the server stays up until workers have saved.
  stop_grace_period: 330s
  depends_on:
    server:
      condition: service_healthy
  networks: [jobs]

x-worker-environment: &worker-environment
  HONE_SERVER: server:7373
  HONE_CREDENTIALS: /run/secrets/worker
  HONE_STOP_SECONDS: "300"

services:
  # New volumes belong to root, so this is root, though without capabilities or a network. The
  # others read what it writes through group 10001.
  secrets:
    <<: [*confined, *server-image]
    user: "0:10001"
    network_mode: none
    entrypoint: [/bin/sh, /make-secrets.sh, /run/secrets]
    environment:
      HONE_HOST: server${SERVER_NAMES:+,}${SERVER_NAMES:-}
    healthcheck:
      disable: true
    volumes:
      - ./make-secrets.sh:/make-secrets.sh:ro
      - original-secrets:/run/secrets/original
      - server-secrets:/run/secrets/server
      - worker-secrets:/run/secrets/worker
      - admin-secrets:/run/secrets/admin
      - grafana-secrets:/run/secrets/grafana

  server:
    <<: [*confined, *server-image]
    restart: unless-stopped
    stop_grace_period: 30s
    depends_on: *after-secrets
    environment:
      HONE_CREDENTIALS: /run/secrets/server
    networks: [jobs, watching]
    ports:
      - ${SERVER_ADDRESS:-127.0.0.1}:${SERVER_PORT:-7373}:7373
      - ${SERVER_ADDRESS:-127.0.0.1}:${WEB_PORT:-7375}:7375
    volumes:
      - server-data:/var/lib/hone
      - server-secrets:/run/secrets/server:ro

  worker:
    <<: *worker
    build:
      context: ../..
      target: worker
      args:
        CUDA: "OFF"
    environment:
      <<: *worker-environment
      HONE_DEVICE: cpu
    volumes:
      - worker-data:/var/lib/hone
      - worker-secrets:/run/secrets/worker:ro

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: ../..
      target: worker
    environment: *worker-environment
    # NCCL needs more than a container's 64 MiB.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            # `utility` brings NVML, and with it the hone_gpu_* metrics.
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]
    volumes:
      - gpu-worker-data:/var/lib/hone
      - worker-secrets:/run/secrets/worker:ro

  # The script `hone` beside this file runs it.
  client:
    <<: *confined
    profiles: [client]
    build:
      context: ../..
      target: client
    group_add: ["10001"]
    environment:
      HOME: /tmp
      HONE_SERVER: server:7373
      HONE_CREDENTIALS: /run/secrets/admin
    networks: [jobs]
    volumes:
      - admin-secrets:/run/secrets/admin:ro

  # It asks for no password, so it is not published.
  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    user: "65534:65534"
    networks: [watching]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus-data:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.3
    restart: unless-stopped
    user: "472:0"
    group_add: ["10001"]
    depends_on: *after-secrets
    networks: [watching]
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ../grafana:/etc/grafana:ro
      - grafana-data:/var/lib/grafana
      - grafana-secrets:/run/secrets/grafana:ro

networks:
  jobs:
  watching:

volumes:
  server-data:
  worker-data:
  gpu-worker-data:
  prometheus-data:
  grafana-data:
  original-secrets:
  server-secrets:
  worker-secrets:
  admin-secrets:
  grafana-secrets:
