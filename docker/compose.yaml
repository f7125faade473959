# A scheduler and CPU workers on one machine, with TLS. See docs/deployment.md.
#   XRFMAP_DATA=/data XRFMAP_USER=$(id -u):$(id -g) docker compose -f docker/compose.yaml up -d
name: xrfmap

x-container: &container
  image: xrfmap:0.2.0-${XRFMAP_FLAVOR:-cpu}
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      FLAVOR: ${XRFMAP_FLAVOR:-cpu}
  user: ${XRFMAP_USER:-10001:10001}
  init: true
  read_only: true
  # Compiled kernels are cached here, and loaded from here.
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    XRFMAP_TLS_DIR: /etc/xrfmap/tls
    XRFMAP_SCHEDULER: tls://scheduler:8786

# At the same path as on the host, so that a path means one thing to clients and workers.
x-data: &data
  type: bind
  source: ${XRFMAP_DATA:?set XRFMAP_DATA to the absolute path that holds scans and results}
  target: ${XRFMAP_DATA}
  bind:
    create_host_path: false

services:
  certs:
    <<: *container
    entrypoint: [sh, -c, "test -f /etc/xrfmap/tls/tls.key || xrfmap certs /etc/xrfmap/tls"]
    network_mode: none
    volumes: ["tls:/etc/xrfmap"]

  scheduler:
    <<: *container
    command:
      - scheduler
      - --state-dir=/var/lib/xrfmap
      - --host=0.0.0.0
      - --port=8786
      - --dashboard-host=0.0.0.0
      - --dashboard-port=8787
      - --input-root=${XRFMAP_DATA}
      - --output-root=${XRFMAP_DATA}
    ports:
      - ${XRFMAP_BIND:-127.0.0.1}:8786:8786
      # Plain HTTP. `docker compose logs scheduler` has its address, with the token.
      - 127.0.0.1:8787:8787
    volumes: [*data, "state:/var/lib/xrfmap", "tls:/etc/xrfmap:ro"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from http.client import HTTPConnection as C; c = C("127.0.0.1", 8787); c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on:
      certs: {condition: service_completed_successfully}
    restart: unless-stopped
    stop_grace_period: 30s

  worker:
    <<: *container
    command: [worker, --device=cpu]
    volumes: [*data, "tls:/etc/xrfmap:ro"]
    depends_on:
      scheduler: {condition: service_healthy}
    restart: unless-stopped
    stop_grace_period: 30s

volumes:
  state:
  tls:
