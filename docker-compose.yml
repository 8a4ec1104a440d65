# A production stack on one machine. Run scripts/make-env first; see docs/operations.md.
name: trainkeep

x-trainkeep: &trainkeep
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 20s
  # Any other TRAINKEEP_* setting can be added to this file.
  env_file:
    - path: .env
      required: false
  environment: &environment
    DATABASE_URL: postgresql://trainkeep:${POSTGRES_PASSWORD:?run scripts/make-env}@postgres:5432/trainkeep
    REDIS_URL: redis://:${REDIS_PASSWORD:?run scripts/make-env}@redis:6379/0
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run scripts/make-env}
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run scripts/make-env}
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    TRAINKEEP_DATA_DIR: /data
    TRAINKEEP_LOG_FORMAT: ${TRAINKEEP_LOG_FORMAT:-json}
    TRAINKEEP_PUBLIC_URL: ${TRAINKEEP_PUBLIC_URL:-http://127.0.0.1:8000}
    TRAINKEEP_STORAGE_ROOTS: ${TRAINKEEP_STORAGE_ROOTS:-s3://checkpoints}
    TRAINKEEP_WEB_WORKERS: ${TRAINKEEP_WEB_WORKERS:-2}
  volumes:
    - data:/data
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }
    bucket: { condition: service_completed_successfully }

x-health: &health
  interval: 30s
  timeout: 20s
  retries: 3
  start_period: 60s
  start_interval: 2s

services:
  web:
    <<: *trainkeep
    command: [trainkeep, web, --host, 0.0.0.0, --port, "8000"]
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:8000:8000
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz', timeout=5)

  worker:
    <<: *trainkeep
    command: [trainkeep, worker, --queues, "default,drills"]
    # Its results are booked to this name. The default is new with each container.
    hostname: worker
    shm_size: 2gb # Data loaders in drills outgrow the default of 64 MB.
    healthcheck:
      <<: *health
      test: [CMD, trainkeep, doctor, local-worker]

  gpu-worker:
    <<: *trainkeep
    profiles: [gpu]
    command: [trainkeep, worker, --queues, gpu]
    environment:
      <<: *environment
      TRAINKEEP_NODE: ${GPU_NODE:-gpu-worker}
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    healthcheck:
      <<: *health
      test: [CMD, trainkeep, doctor, local-worker]

  beat:
    <<: *trainkeep
    command: [trainkeep, beat]
    healthcheck:
      <<: *health
      test: [CMD, trainkeep, doctor, beat]

  bucket:
    <<: *trainkeep
    restart: on-failure:10
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "checkpoints" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="checkpoints")
    healthcheck:
      disable: true
    depends_on:
      s3: { condition: service_healthy }

  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: trainkeep
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run scripts/make-env}
    shm_size: 256mb
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, trainkeep]

  # It keeps nothing on disk: a lost message is published again from the database.
  redis:
    image: redis:7.2-bookworm
    restart: unless-stopped
    command:
      [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?run scripts/make-env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run scripts/make-env}
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  # Only the S3 port checks credentials, so the others stay on the container's loopback.
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.port=9333
      - -master.volumeSizeLimitMB=1024
      - -volume.port=8080
      - -volume.max=0
      - -filer.port=8888
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run scripts/make-env}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run scripts/make-env}
    ports:
      - ${LISTEN_ADDRESS:-127.0.0.1}:8333:8333
    volumes:
      - s3:/data
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

volumes:
  data:
  postgres:
  s3:
