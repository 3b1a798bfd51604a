version: v2
modules:
  - path: proto
lint:
  use:
    - BASIC
breaking:
  use:
    - FILE
  # No program can import the Go packages of these, which are internal.
  ignore_only:
    FILE_SAME_GO_PACKAGE:
      - proto/rafthost/mesh
      - proto/rafthost/wire
