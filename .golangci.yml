version: "2"

run:
  timeout: 15m
  build-tags: [browser]
  allow-parallel-runners: true

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable:
    - gofmt

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - usetesting
    - wastedassign

  exclusions:
    generated: strict
    presets:
      - std-error-handling # Close, and printing to a terminal

  settings:
    gocritic:
      disabled-checks:
        - appendAssign
        - ifElseChain
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,*testing.B,testing.TB"
        - name: context-keys-type
        - name: error-return
        - name: error-strings
        - name: errorf
        - name: exported
          arguments: [disableStutteringCheck]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: unexported-return
        - name: unreachable-code

    # Imports point down the table of packages, never up. Each of the first rules
    # keeps one row from the rows below it. Tests may reach further.
    depguard:
      rules:
        fronts:
          files:
            - "!$test"
            - "${config-path}/{kv,cluster,host,router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{engine,replica,wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/server, desc: it lies above}
        store:
          files:
            - "!$test"
            - "${config-path}/{cluster,host,router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{engine,replica,wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/kv, desc: it lies above}
        cluster:
          files:
            - "!$test"
            - "${config-path}/{host,router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{engine,replica,wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/cluster, desc: it lies above}
        host:
          files:
            - "!$test"
            - "${config-path}/{router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{engine,replica,wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/host, desc: it lies above}
        engine:
          files:
            - "!$test"
            - "${config-path}/{router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{replica,wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/engine, desc: it lies above}
        replica:
          files:
            - "!$test"
            - "${config-path}/{router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/replica, desc: it lies above}
        router:
          files:
            - "!$test"
            - "${config-path}/{snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/router, desc: it lies above}
        snapshotstream:
          files:
            - "!$test"
            - "${config-path}/{shard,transport}/**"
            - "${config-path}/internal/{wal,mesh,codec,vfs,raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/snapshotstream, desc: it lies above}
        transports:
          files:
            - "!$test"
            - "${config-path}/shard/**"
            - "${config-path}/internal/{wal,mesh,codec,vfs,raft,quorum,wire}/**"
            - "${config-path}/transport/*.go"
          deny:
            - {pkg: github.com/rafthost/raft-host/transport/quic, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/transport/tcp, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/transport/memory, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/transport/transporttest, desc: it lies above}
        plumbing:
          files:
            - "!$test"
            - "${config-path}/{shard,transport}/**"
            - "${config-path}/internal/{raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/wal, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/mesh, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/codec, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/vfs, desc: it lies above}
        protocol:
          files:
            - "!$test"
            - "${config-path}/{shard,transport}/**"
            - "${config-path}/internal/{quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/raft, desc: it lies above}
        public-api-only:
          files:
            - "!$test"
            - "${config-path}/{kv,cluster}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/engine, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/replica, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/raft, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/wal, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/mesh, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/codec, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/wire, desc: an embedder could not use it}
        light-embedding:
          files:
            - "!$test"
            - "${config-path}/{host,router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{engine,replica,telemetry,wal,mesh,codec,vfs,raft,quorum,wire,peerlink}/**"
          deny:
            - {pkg: github.com/cockroachdb/pebble, desc: embedders would link it}
            - {pkg: connectrpc.com, desc: embedders would link it}
            - {pkg: go.opentelemetry.io/otel/sdk, desc: embedders would link it}
        pure-protocol:
          files:
            - "!$test"
            - "${config-path}/internal/{raft,quorum}/**"
          deny:
            - {pkg: os, desc: the protocol is deterministic}
            - {pkg: net, desc: the protocol is deterministic}
            - {pkg: sync, desc: the protocol is deterministic}
            - {pkg: crypto/rand, desc: the protocol is deterministic}
