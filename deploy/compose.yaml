# Two servers over PostgreSQL, Redis and Kafka. docs/docker.md says how to start it.
name: toprank

x-server: &server
  build: ..
  restart: unless-stopped
  stop_grace_period: 30s # A server drains connections for up to 20 seconds.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    TOPRANK_ADMIN_KEY: ${TOPRANK_ADMIN_KEY:?set it to a long random text}
    TOPRANK_STORE: postgresql://toprank:${POSTGRES_PASSWORD:?set it to random letters and digits}@postgres:5432/toprank
    TOPRANK_INDEX: redis://:${REDIS_PASSWORD:?set it to random letters and digits}@redis:6379
    TOPRANK_KAFKA: kafka:9092
  networks: [default, backing]
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }
    kafka: { condition: service_healthy }

services:
  toprank-1:
    <<: *server
    ports: ["127.0.0.1:8080:8080"]

  toprank-2:
    <<: *server
    ports: ["127.0.0.1:8081:8080"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: toprank
      POSTGRES_DB: toprank
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to random letters and digits}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [backing]
    healthcheck:
      # Check over TCP: the temporary server that initializes the database listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=toprank]
      interval: 5s
      start_period: 1m

  # Persistence is off, because the index can be rebuilt from the store.
  redis:
    image: redis:8
    restart: unless-stopped
    command:
      - redis-server
      - --save
      - ""
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?set it to random letters and digits}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it to random letters and digits}
    networks: [backing]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  # Kafka has no authentication: any container on the `backing` network can submit scores.
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    networks: [backing]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 15s
      timeout: 15s
      start_period: 1m

networks:
  backing:
    internal: true

volumes:
  postgres:
  kafka:
