# Hone's three images. docs/install.md describes them.
#
#   docker build --target server --tag hone-server .
#   docker build --target worker --tag hone-worker .      with --build-arg CUDA=OFF, for the CPU only
#   docker build --target client --tag hone-client .
ARG BASE=debian:12-slim

# The server and the client are built without fetching LibTorch.
FROM ${BASE} AS build-service
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/hone \
    scripts/setup --without-tests --without-torch && \
    cpack --config build/CPackConfig.cmake -D CPACK_COMPONENTS_ALL='client;server' -B /packages
# buildah 1.28 mounts a cached stage as it was before its last step, so that must not be the build.
LABEL hone.packages=service

FROM build-service AS build-worker
ARG CUDA=ON
RUN --mount=type=cache,target=/root/.cache/hone \
    scripts/setup --with-torch "$([ "$CUDA" = OFF ] && echo --without-cuda || echo --with-cuda)" && \
    cpack --config build/CPackConfig.cmake -D CPACK_COMPONENTS_ALL='worker;libtorch' -B /packages
LABEL hone.packages=worker

FROM ${BASE} AS runtime
RUN groupadd --gid 10001 hone && \
    useradd --uid 10001 --gid hone --home-dir /var/lib/hone --shell /usr/sbin/nologin hone && \
    install --directory --owner hone --group hone /var/lib/hone /work
ENV HOME=/var/lib/hone

FROM runtime AS server
RUN --mount=type=bind,from=build-service,source=/packages,target=/packages \
    apt-get update && apt-get install --yes --no-install-recommends /packages/hone-server_*.deb && \
    rm -rf /var/lib/apt/lists/* /var/cache/apt/*
ENV HONE_DATA_DIR=/var/lib/hone/data \
    HONE_LISTEN=0.0.0.0:7373 \
    HONE_METRICS_LISTEN=0.0.0.0:7374 \
    HONE_HTTP_LISTEN=0.0.0.0:7375 \
    HONE_LOG_FORMAT=json
USER 10001:10001
EXPOSE 7373 7374 7375
HEALTHCHECK --start-period=30s CMD ["hone-server", "health"]
ENTRYPOINT ["hone-server"]

# The client is there for `hone doctor --device`.
FROM runtime AS worker
RUN --mount=type=bind,from=build-worker,source=/packages,target=/packages \
    apt-get update && \
    apt-get install --yes --no-install-recommends \
      /packages/hone-worker_*.deb /packages/hone-libtorch_*.deb /packages/hone-client_*.deb && \
    rm -rf /var/lib/apt/lists/* /var/cache/apt/*
# With the Hub's cache inside the worker's own, --cache_size bounds that too.
ENV HONE_WORK_DIR=/var/lib/hone/work \
    HF_HUB_CACHE=/var/lib/hone/work/cache/hub/shared \
    HONE_LOG_FORMAT=json \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
HEALTHCHECK --start-period=60s CMD ["hone-worker", "health"]
ENTRYPOINT ["hone-worker"]

FROM runtime AS client
RUN --mount=type=bind,from=build-service,source=/packages,target=/packages \
    apt-get update && apt-get install --yes --no-install-recommends /packages/hone-client_*.deb && \
    rm -rf /var/lib/apt/lists/* /var/cache/apt/*
USER 10001:10001
WORKDIR /work
ENTRYPOINT ["hone"]
