# "goreleaser release --snapshot --clean" builds all of this into dist, and publishes nothing.
version: 2
# Without this, the binary would be named after the git remote.
project_name: raft-host

builds:
  - main: ./cmd/raft-host
    env: [CGO_ENABLED=0]
    # The binary takes its version from the commit's tag.
    flags: [-trimpath, -buildvcs=true]
    ldflags: [-s -w]
    mod_timestamp: "{{ .CommitTimestamp }}"
    goos: [linux, darwin, windows]
    goarch: [amd64, arm64]

archives:
  - files: [LICENSE, README.md, deploy/raft-host.service]
    format_overrides:
      - goos: windows
        formats: [zip]

nfpms:
  - formats: [deb, rpm]
    maintainer: The raft-host authors
    description: A sharded, linearizable key-value store on many Raft groups
    license: Apache-2.0
    contents:
      - src: deploy/raft-host.service
        dst: /usr/lib/systemd/system/raft-host.service
      - src: deploy/raft-host.sysusers
        dst: /usr/lib/sysusers.d/raft-host.conf
      - dst: /etc/raft-host
        type: dir
    scripts:
      postinstall: deploy/postinstall.sh

changelog:
  disable: true
