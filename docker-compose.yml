# A MongoDB for Pilot. See docs/database.md.
services:
  mongodb:
    image: mongo:8.0
    restart: unless-stopped
    environment:
      MONGO_INITDB_ROOT_USERNAME: pilot
      MONGO_INITDB_ROOT_PASSWORD: ${PILOT_DB_PASSWORD:?choose a password, for example with `openssl rand -hex 24`}
      # The image sets this to 0, with which MongoDB 8.0 refuses to start on Linux 6.19 and later (SERVER-121912).
      GLIBC_TUNABLES: glibc.pthread.rseq=1
    ports:
      - 127.0.0.1:${PILOT_DB_PORT:-27017}:27017
    volumes:
      - data:/data/db
    healthcheck:
      # By the service's name: the server that sets the password up listens on loopback, and is not the real one.
      test: [CMD, mongosh, --quiet, --host, mongodb, --eval, "db.adminCommand('ping')"]
      interval: 10s
      timeout: 10s
      retries: 5
      start_period: 30s

volumes:
  data:
