# The example in examples/shop.py, with two schedulers, a worker and Flower. See docs/deploying.md.

x-environment: &environment
  CELERY_BROKER_URL: redis://redis:6379/0
  CHAINS_STORE_URL: postgresql+psycopg://shop@postgres/shop
  # Kept out of the URL, so that it may hold any character.
  PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password for PostgreSQL}

x-often: &often
  interval: 15s
  timeout: 15s
  retries: 4
  start_period: 30s

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment: *environment
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy
  init: true
  restart: unless-stopped

x-scheduler: &scheduler
  <<: *node
  command: [celery, -A, shop, beat, -S, celery_chains.Scheduler, --loglevel=INFO]
  healthcheck:
    <<: *often
    test: [CMD, celery, -A, shop, chains, doctor, --only, schedulers, --only, overdue]

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password for PostgreSQL}
    volumes:
      - store:/var/lib/postgresql/data
    healthcheck:
      <<: *often
      interval: 3s
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, shop]
    restart: unless-stopped

  redis:
    image: redis:7
    healthcheck:
      <<: *often
      interval: 3s
      test: [CMD, redis-cli, ping]
    restart: unless-stopped

  beat-1: *scheduler
  beat-2: *scheduler

  worker:
    <<: *node
    command: [celery, -A, shop, worker, --concurrency=2, --hostname=worker@shop, --loglevel=INFO]
    stop_grace_period: 1m
    healthcheck:
      <<: *often
      test: [CMD, celery, -A, shop, inspect, ping, --destination=worker@shop, --timeout=5]

  flower:
    <<: *node
    command: [celery, -A, shop, flower]
    environment:
      <<: *environment
      FLOWER_ADDRESS: 0.0.0.0
      FLOWER_PORT: "5555"
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?Choose user:password for Flower}
    ports:
      - 127.0.0.1:5555:5555
    healthcheck:
      <<: *often
      test:
        - CMD
        - python
        - -c
        - import os, urllib.request as r; r.urlopen(f"http://127.0.0.1:{os.environ['FLOWER_PORT']}/healthcheck")

volumes:
  store:
