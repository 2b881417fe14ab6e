# docker build -t paceline .
# docker run -p 8000:8000 -v paceline-models:/models paceline [MODEL] [FLAGS]

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p paceline && strip target/release/paceline

FROM debian:bookworm-slim
# The image's tag fixes the release; within it, the latest fixes are wanted.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home paceline \
    && install -d -o paceline /models
COPY --from=build /source/target/release/paceline /usr/local/bin/paceline
USER 10001
ENV HF_HOME=/models
VOLUME /models
EXPOSE 8000
# The first start may have a large model to fetch.
HEALTHCHECK --start-period=30m CMD ["curl", "--fail", "--silent", "--output", "/dev/null", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["paceline", "serve", "--host", "0.0.0.0"]
