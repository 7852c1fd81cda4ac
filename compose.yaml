# A whole pool on one machine. See docs/containers.md.
name: sluiceway

x-environment: &environment
  DATABASE_URL: postgresql://sluiceway:${POSTGRES_PASSWORD:?Set it in .env}@postgres/sluiceway
  REDIS_URL: redis://redis:6379/0
  SLUICEWAY_CONFIG: /etc/sluiceway/sluiceway.toml

x-sluiceway: &sluiceway
  build: .
  init: true
  environment: *environment
  # The folder, since a mounted file would keep its old text when an editor replaces it.
  volumes: ["./settings:/etc/sluiceway:ro"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 35s # `shutdown_grace`, and time to record the calls that it cuts off.
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: sluiceway
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      # Over TCP, since the server that first creates the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, sluiceway]
      interval: 5s
      start_period: 60s

  redis:
    image: redis:7
    command: [redis-server, --save, "", --maxmemory, 128mb, --maxmemory-policy, noeviction]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  migrate:
    <<: *sluiceway
    command: migrate
    restart: "no"
    depends_on:
      postgres: { condition: service_healthy }

  worker:
    <<: *sluiceway
    command: worker --metrics-port 9100 --metrics-host 0.0.0.0
    env_file: [{ path: providers.env, required: false }] # Only workers get the providers' keys.
    deploy: { replicas: 2 }

  beat:
    <<: *sluiceway
    command: beat --alive-file /tmp/beat-alive

  serve:
    <<: *sluiceway
    command: serve --host 0.0.0.0 --port 8000 --metrics-port 9100 --metrics-host 0.0.0.0
    ports: ["127.0.0.1:8000:8000"]

  dashboard:
    <<: *sluiceway
    command: dashboard --host 0.0.0.0 --port 8050
    environment:
      <<: *environment
      SLUICEWAY_DASHBOARD_PASSWORD: ${SLUICEWAY_DASHBOARD_PASSWORD:?Set it in .env}
    ports: ["127.0.0.1:8050:8050"]

volumes:
  postgres:
