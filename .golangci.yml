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
    rules:
      # A replica embeds some parts for their exported methods, and otherwise names the part that it means.
      - {path: internal/core/replica/, linters: [staticcheck], text: QF1008}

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

    # Imports point down the table of packages in docs/architecture.md, never up.
    # Tests may reach further.
    depguard:
      rules:
        daemon:
          files:
            - "!$test"
            - "${config-path}/internal/daemon/**"
            - "${config-path}/cmd/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/operator, desc: an embedder has only package admin}
            - {pkg: github.com/rafthost/raft-host/internal/core, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/net, desc: an embedder could not use it}
        behind-admin:
          files:
            - "!$test"
            - "${config-path}/internal/operator/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/admin, desc: it lies above}
        operator:
          files:
            - "!$test"
            - "${config-path}/{admin,internal/operator}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/daemon, desc: it lies above}
        store:
          files:
            - "!$test"
            - "${config-path}/{kv,statedb}/**"
            - "${config-path}/internal/client/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/daemon, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/operator, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/admin, desc: it lies above}
        cluster:
          files:
            - "!$test"
            - "${config-path}/cluster/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/daemon, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/operator, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/admin, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/client, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/kv, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/statedb, desc: it lies above}
        directory:
          files:
            - "!$test"
            - "${config-path}/cluster/internal/{directory,peers,placement}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/cluster/internal/controller, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/cluster/internal/lifecycle, desc: it lies above}
        below-directory:
          files:
            - "!$test"
            - "${config-path}/cluster/internal/{peers,placement}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/cluster/internal/directory, desc: it lies above}
        pure-placement:
          files:
            - "!$test"
            - "${config-path}/cluster/internal/placement/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/host, desc: a plan depends on its input alone}
            - {pkg: github.com/rafthost/raft-host/cluster/internal/peers, desc: a plan depends on its input alone}
            - {pkg: os, desc: a plan depends on its input alone}
            - {pkg: time, desc: a plan depends on its input alone}
            - {pkg: crypto/rand, desc: a plan depends on its input alone}
        host:
          files:
            - "!$test"
            - "${config-path}/host/**"
            - "${config-path}/internal/{datadir,pebbledb}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/daemon, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/operator, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/admin, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/client, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/kv, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/statedb, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/cluster, desc: it lies above}
        core:
          files:
            - "!$test"
            - "${config-path}/internal/core/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/daemon, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/operator, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/admin, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/client, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/kv, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/statedb, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/cluster, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/host, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/datadir, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/net, desc: it lies above}
        net:
          files:
            - "!$test"
            - "${config-path}/internal/net/**"
            - "${config-path}/{feed,multishard,router,snapshotstream,shard,transport}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/daemon, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/operator, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/admin, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/client, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/kv, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/statedb, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/cluster, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/host, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/datadir, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core, desc: it lies above}
        base:
          files:
            - "!$test"
            - "${config-path}/internal/base/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/daemon, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/operator, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/admin, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/client, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/kv, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/statedb, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/cluster, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/host, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/datadir, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/net, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/router, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/shard, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/snapshotstream, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/transport, desc: it lies above}
        replica:
          files:
            - "!$test"
            - "${config-path}/internal/core/replica/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/core/engine, desc: it lies above}
        encoding:
          files:
            - "!$test"
            - "${config-path}/internal/core/{results,telemetry,explain,journal,codec,wal}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/core/engine, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core/replica, desc: it lies above}
        protocol:
          files:
            - "!$test"
            - "${config-path}/internal/core/{raft,quorum,wire}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/core/engine, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core/replica, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core/results, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core/telemetry, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core/codec, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/internal/core/wal, desc: it lies above}
        contracts:
          files:
            - "!$test"
            - "${config-path}/shard/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/net, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/router, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/snapshotstream, desc: it lies above}
            - {pkg: github.com/rafthost/raft-host/transport, desc: it lies above}
        public-api-only:
          files:
            - "!$test"
            - "${config-path}/{kv,statedb,cluster}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/core, desc: an embedder could not use it}
            - {pkg: github.com/rafthost/raft-host/internal/net, desc: an embedder could not use it}
        no-test-tools:
          files:
            - "!$test"
            - "${config-path}/{admin,cmd,kv,statedb,cluster,host,feed,multishard,router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{base,client,core,daemon,datadir,net,operator,pebbledb}/**"
          deny:
            - {pkg: github.com/rafthost/raft-host/internal/testing, desc: it is for tests}
        light-embedding:
          files:
            - "!$test"
            - "${config-path}/{host,feed,multishard,router,snapshotstream,shard,transport}/**"
            - "${config-path}/internal/{base,core,datadir,lockwait,net}/**"
          deny:
            - {pkg: github.com/cockroachdb/pebble, desc: embedders would link it}
            - {pkg: github.com/rafthost/raft-host/internal/pebbledb, desc: embedders would link Pebble}
            - {pkg: connectrpc.com, desc: embedders would link it}
            - {pkg: go.opentelemetry.io/otel/sdk, desc: embedders would link it}
        pure-protocol:
          files:
            - "!$test"
            - "${config-path}/internal/core/{raft,quorum}/**"
          deny:
            - {pkg: os, desc: the protocol is deterministic}
            - {pkg: net, desc: the protocol is deterministic}
            - {pkg: sync, desc: the protocol is deterministic}
            - {pkg: crypto/rand, desc: the protocol is deterministic}
