# Kafka, a model of a simulated city, workers, a feed of stays, Prometheus and Grafana. See docs/operations.md.
name: poiformer

x-poiformer: &poiformer
  build: {context: ., dockerfile: deploy/Dockerfile}
  volumes: ["data:/data"]
  environment: &settings
    POIFORMER_BROKER: kafka:19092
    POIFORMER_MODEL: model

x-with-key: &with-key # only train and refresh mount the key of the model's digests
  <<: *poiformer
  volumes: ["data:/data", "keys:/keys"]
  environment: &key-settings
    <<: *settings
    POIFORMER_KEY_FILE: /keys/digest.key

x-after-set-up: &after-set-up
  kafka: {condition: service_healthy}
  model: {condition: service_completed_successfully}

x-worker: &worker
  <<: *poiformer
  command: [poiformer, worker]
  depends_on: *after-set-up
  restart: unless-stopped
  stop_grace_period: 15s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/healthz')"]
    interval: 15s
    start_period: 60s

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 10s
      timeout: 20s
      retries: 12

  model: # does not overwrite an existing model
    <<: *with-key
    command:
      - sh
      - -ec
      - |
        test -f city/test.parquet || poiformer simulate --out city --users 500
        test -f model/manifest.json || poiformer train --pois city/pois.parquet --stays city/train.parquet --out model --effort 0.2

  worker: *worker

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    build: {context: ., dockerfile: deploy/Dockerfile, args: {TORCH: cuda}}
    environment: {<<: *settings, POIFORMER_DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  refresh: # counts each day's stays and confirmations; the workers reload the resulting model
    <<: *with-key
    command:
      - sh
      - -c
      - while sleep "$$REFRESH_EVERY_S"; do poiformer refresh --broker "$$POIFORMER_BROKER" --out "$$POIFORMER_MODEL"; done
    environment: {<<: *key-settings, REFRESH_EVERY_S: "86400"}
    depends_on: *after-set-up
    restart: unless-stopped
    init: true

  feed:
    <<: *poiformer
    command: [poiformer, send, --stays, city/test.parquet, --hide-labels, --rate, "10"]
    depends_on: *after-set-up

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment: # anonymous read access, with no admin account
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/poiformer.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/poiformer.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/poiformer.json:ro

volumes:
  data:
  kafka:
  keys:
