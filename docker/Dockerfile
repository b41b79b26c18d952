# From the repository's root: docker build -f docker/Dockerfile -t snapserve .

# The builder's glibc may not be newer than the runtime's, and the snapshot agent needs 2.38 or later.
ARG BUILDER_IMAGE=docker.io/library/rust:1.95-slim-trixie
ARG RUNTIME_IMAGE=docker.io/library/debian:trixie-slim

FROM ${BUILDER_IMAGE} AS build
RUN apt-get update -q \
 && apt-get install -qy --no-install-recommends cmake g++ libclang-dev make \
    glslc libvulkan-dev spirv-headers \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /build
COPY . .
# The target folder outlives this build, and Cargo judges sources by their age.
RUN --mount=type=cache,id=snapserve-registry,target=/usr/local/cargo/registry \
    --mount=type=cache,id=snapserve-target,target=/build/target,sharing=locked \
    touch build.rs src/lib.rs src/main.rs \
 && scripts/package --no-wheel \
 && mkdir /out && tar -xzf target/dist/*.tar.gz -C /out --strip-components 1

FROM ${RUNTIME_IMAGE}
RUN apt-get update -q \
 && apt-get install -qy --no-install-recommends ca-certificates libvulkan1 \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 snapserve \
 && useradd --uid 10001 --gid 10001 --home-dir /data --no-log-init snapserve \
 && install -d -o snapserve -g snapserve /cache /data
COPY --from=build /out /usr/local

LABEL org.opencontainers.image.title=snapserve org.opencontainers.image.licenses=Apache-2.0
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
ENV HOME=/data XDG_CACHE_HOME=/cache SNAPSERVE_HOST=0.0.0.0 SNAPSERVE_SNAPSHOT_DIR=/data/snapshots
EXPOSE 30000
ENTRYPOINT ["snapserve"]
CMD ["serve"]
