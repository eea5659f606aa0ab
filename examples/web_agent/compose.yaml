name: shop

x-image: &image
  build: .
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped

services:
  db:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: backstay
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes: [data:/var/lib/postgresql/data]
    networks: [store]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, backstay]
      interval: 2s
      retries: 30

  backstay:
    <<: *image
    command: [backstay, serve, --host, 0.0.0.0, --tls, /run/secrets/certificate, /run/secrets/key]
    environment:
      BACKSTAY_URL: postgresql://backstay:${POSTGRES_PASSWORD}@db/backstay
    secrets: [certificate, key]
    ports: ["127.0.0.1:8470:8470"]
    networks: [default, store]
    depends_on:
      db: {condition: service_healthy}

  # It has neither the database's network nor an operator's token, so it can't promote itself.
  agent:
    <<: *image
    environment:
      BACKSTAY_URL: https://backstay:8470
      BACKSTAY_TOKEN: ${AGENT_TOKEN:-}
      SSL_CERT_FILE: /run/secrets/authorities
      MODEL_URL: http://fakes:9000
      MODEL_API_KEY: none
      PAYMENTS_URL: http://payments.internal:9000
    secrets: [authorities]
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [backstay, fakes]
    # `exec` gives requests 30 s to finish, and the server 30 s more to stop.
    stop_grace_period: 65s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 5s

  fakes:
    <<: *image
    command: [uvicorn, "fakes:app", --host, 0.0.0.0, --port, "9000"]
    volumes: [./fakes.py:/srv/fakes.py:ro]
    ports: ["127.0.0.1:9000:9000"]
    networks:
      default: {aliases: [payments.internal]}

networks:
  store: {internal: true}

volumes:
  data:

secrets:
  certificate: {file: certs/server.pem}
  key: {file: certs/server.key}
  authorities: {file: certs/authorities.pem}
