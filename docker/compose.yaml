# Two replicas that share a bucket, behind a router on http://127.0.0.1:30000.
#   SNAPSERVE_API_KEY=... docker compose -f docker/compose.yaml up --build
name: snapserve

# The store has no published port, so only these containers can reach it.
x-bucket-keys: &bucket-keys
  AWS_ACCESS_KEY_ID: snapserve
  AWS_SECRET_ACCESS_KEY: ${BUCKET_SECRET:-only-inside-this-network}

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  router:
    <<: *confined
    image: docker.io/library/haproxy:3.2-alpine
    environment:
      REPLICAS: replica
    volumes:
      - ./kubernetes/base/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    ports:
      - 127.0.0.1:30000:30000
    # It closes after the replicas' open requests have ended.
    stop_grace_period: 90s
    depends_on: [replica]

  replica:
    <<: *confined
    image: snapserve
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/Dockerfile
    deploy:
      replicas: 2
    environment:
      <<: *bucket-keys
      AWS_ENDPOINT_URL: http://store:8333
      AWS_REGION: us-east-1
      SNAPSERVE_MODEL_PATH: ${SNAPSERVE_MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}
      SNAPSERVE_API_KEY: ${SNAPSERVE_API_KEY:?choose the key that clients will send}
      SNAPSERVE_SNAPSHOT_REMOTE: s3://snapserve/state
      # Both share one machine, and each would otherwise count on all of it.
      SNAPSERVE_THREADS: ${SNAPSERVE_THREADS:-2}
      SNAPSERVE_MAX_WARM_MEMORY_GB: "1"
      SNAPSERVE_DRAIN_SECONDS: "30"
    volumes:
      - models:/cache
      # Unnamed, so that each replica has its own.
      - /data
    tmpfs: [/tmp]
    # The drain, and then time to write every conversation's head to the bucket.
    stop_grace_period: 90s
    depends_on:
      store:
        condition: service_healthy

  store:
    image: docker.io/chrislusf/seaweedfs:4.18
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -filer -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
      -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *bucket-keys
    volumes:
      - bucket:/data
    restart: unless-stopped
    # Healthy once the bucket exists.
    healthcheck:
      test: >-
        wget -qO /dev/null http://127.0.0.1:8333/healthz &&
        printf 's3.bucket.create -name snapserve\n' | weed shell -master=127.0.0.1:9333 >/dev/null 2>&1;
        wget -qO /dev/null http://127.0.0.1:8888/buckets/snapserve/
      interval: 5s
      timeout: 20s
      retries: 12

volumes:
  bucket:
  models:
