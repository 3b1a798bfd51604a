# The plugins run at the versions that tools/go.mod pins.
version: v2
plugins:
  - local: [go, tool, -modfile=tools/go.mod, protoc-gen-go]
    out: .
    opt: module=github.com/rafthost/raft-host
  - local: [go, tool, -modfile=tools/go.mod, protoc-gen-connect-go]
    out: .
    opt: module=github.com/rafthost/raft-host
