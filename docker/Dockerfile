# From the repository's root: docker build -f docker/Dockerfile -t snapserve .

# The builder's glibc may not be newer than the runtime's, and the snapshot agent needs 2.38 or later.
ARG BUILDER_IMAGE=docker.io/library/rust:1.95-slim-trixie
ARG RUNTIME_IMAGE=docker.io/library/debian:trixie-slim

FROM ${BUILDER_IMAGE} AS build
RUN apt-get update -q \
 && apt-get install -qy --no-install-recommends cmake g++ libclang-dev make \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /build
COPY . .
# The target folder outlives this build, hence the first two commands. Cargo judges sources by their
# age, and the engine's build script fails on the dangling links that its last run left.
RUN --mount=type=cache,id=snapserve-registry,target=/usr/local/cargo/registry \
    --mount=type=cache,id=snapserve-target,target=/build/target,sharing=locked \
    touch build.rs src/lib.rs src/main.rs \
 && find target -maxdepth 3 -xtype l -delete \
 && cargo build --release --locked --features portable --message-format=json-render-diagnostics >messages \
 && engine=$(sed -n '/llama-cpp-sys-2/s/.*"out_dir":"\([^"]*\)".*/\1/p' messages) \
 && mkdir /out \
 && cp -P target/release/snapserve "$engine"/lib/lib*.so.* "$engine"/backends/*.so /out \
 && find /out -type f -exec strip {} +

FROM ${RUNTIME_IMAGE}
RUN apt-get update -q \
 && apt-get install -qy --no-install-recommends ca-certificates libgomp1 libstdc++6 \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 snapserve \
 && useradd --uid 10001 --gid 10001 --home-dir /data --no-log-init snapserve \
 && install -d -o snapserve -g snapserve /cache /data
# The worker looks for the CPU backends beside the binary.
COPY --from=build /out /opt/snapserve
COPY LICENSE /opt/snapserve/
RUN ln -s /opt/snapserve/snapserve /usr/local/bin/snapserve \
 && echo /opt/snapserve >/etc/ld.so.conf.d/snapserve.conf \
 && ldconfig

LABEL org.opencontainers.image.title=snapserve org.opencontainers.image.licenses=Apache-2.0
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
ENV HOME=/data XDG_CACHE_HOME=/cache SNAPSERVE_HOST=0.0.0.0 SNAPSERVE_SNAPSHOT_DIR=/data/snapshots
EXPOSE 30000
ENTRYPOINT ["snapserve"]
CMD ["serve"]
