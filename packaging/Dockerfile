# From the repository's root: docker build -f packaging/Dockerfile -t plimsoll .
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 plimsoll \
    && install -d -o plimsoll /models
COPY --from=build /source/target/release/plimsoll /usr/local/bin/
USER 1000
# Compiled GPU kernels are kept on the volume too, which stays writable under a read-only root.
ENV HF_HOME=/models XDG_CACHE_HOME=/models/.cache
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["plimsoll", "serve", "--host", "0.0.0.0"]
