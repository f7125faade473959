# From the repository's root:
#   docker build -f docker/Dockerfile --build-arg FLAVOR=cuda12 -t xrfmap:0.2.0-cuda12 .
# FLAVOR is cpu, cuda12 or cuda13. CUDA's libraries come as wheels, so one base serves all three.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY xrfmap xrfmap
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM ${BASE}
ARG FLAVOR=cpu
LABEL org.opencontainers.image.title="xrfmap" \
      org.opencontainers.image.description="Process large X-ray fluorescence maps with Dask" \
      org.opencontainers.image.licenses="MIT"

# The dependencies have a layer of their own, which a change to the source leaves in the cache.
COPY docker/locks/${FLAVOR}.txt /opt/requirements.txt
RUN python -m venv /opt/xrfmap \
 && /opt/xrfmap/bin/pip install --no-cache-dir --no-deps --only-binary :all: -r /opt/requirements.txt
COPY --from=build /wheels /opt/wheels
RUN /opt/xrfmap/bin/pip install --no-cache-dir --no-deps /opt/wheels/xrfmap-*.whl \
 && /opt/xrfmap/bin/pip check

# Sites run the image as the owner of their data, so any user may write to a new volume here.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp xrfmap \
 && install -d -m 1777 /var/lib/xrfmap /etc/xrfmap

# Only /tmp need be writable. USER names an id that has no entry in /etc/passwd.
ENV PATH=/opt/xrfmap/bin:$PATH \
    HOME=/tmp \
    USER=xrfmap \
    NUMBA_CACHE_DIR=/tmp/numba \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
EXPOSE 8786 8787
ENTRYPOINT ["xrfmap"]
CMD ["--help"]
