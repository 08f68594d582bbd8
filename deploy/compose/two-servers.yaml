# Goes on top of compose.yaml: two servers on your PostgreSQL and your bucket, which engines.env names.
x-shared: &shared
  env_file: ["${ENGINES_FILE:-engines.env}"]
  environment:
    HONE_SECRET_KEY_FILE: /run/secrets/server/secret.key
  networks:
    watching:
      aliases: [servers]

x-caller: &caller
  environment:
    HONE_SERVER: server:7373,server-2:7373

services:
  secrets:
    environment:
      HONE_HOST: server,server-2${SERVER_NAMES:+,}${SERVER_NAMES:-}

  server: *shared

  server-2:
    <<: *shared
    extends: {file: compose.yaml, service: server}
    ports: !override
      - ${SERVER_ADDRESS:-127.0.0.1}:${SERVER_2_PORT:-7383}:7373
      - ${SERVER_ADDRESS:-127.0.0.1}:${WEB_2_PORT:-7385}:7375
    volumes:
      - server-2-data:/var/lib/hone

  worker: *caller
  gpu-worker: *caller
  client: *caller

  prometheus:
    volumes:
      - ../kubernetes/two-servers/prometheus.yml:/etc/prometheus/prometheus.yml:ro

volumes:
  server-2-data:
