# From the top of the repository: docker build -f packaging/Dockerfile -t topic-relay .
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin topic-relay

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home topic-relay \
    && install --directory --owner topic-relay --mode 700 /var/lib/topic-relay \
    && install --directory /etc/topic-relay
COPY --from=build /src/target/release/topic-relay /usr/local/bin/topic-relay
# Merged with the files mounted at /etc/topic-relay.
RUN echo '{"global": {"application": {"dataDirectory": "/var/lib/topic-relay"}}}' > /etc/topic-relay-image.json
USER 10001
VOLUME /var/lib/topic-relay
EXPOSE 8080 8085
ENTRYPOINT ["topic-relay"]
CMD ["run", "/etc/topic-relay", "/etc/topic-relay-image.json"]
