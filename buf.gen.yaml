# The plugins come from the main module's go.mod, so each matches the runtime
# that its code is built against.
version: v2
plugins:
  - local: [go, run, google.golang.org/protobuf/cmd/protoc-gen-go]
    out: .
    opt: module=github.com/rafthost/raft-host
  - local: [go, run, connectrpc.com/connect/v2/cmd/protoc-gen-connect-go]
    out: .
    opt: module=github.com/rafthost/raft-host
