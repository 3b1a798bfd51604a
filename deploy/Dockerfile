# Build from the root of the repository: docker build -f deploy/Dockerfile -t raft-host .
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/usr/local/bin/raft-host ./cmd/raft-host
RUN mkdir -p /out/var/lib/raft-host

FROM gcr.io/distroless/static:nonroot
COPY --from=build /out/usr/local/bin/raft-host /usr/local/bin/raft-host
COPY --from=build --chown=nonroot:nonroot /out/var/lib/raft-host /var/lib/raft-host
VOLUME /var/lib/raft-host
EXPOSE 7400/tcp 7600/udp
ENTRYPOINT ["/usr/local/bin/raft-host"]
CMD ["help"]
