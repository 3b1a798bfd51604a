apiVersion: v2
name: raft-host
description: A sharded, linearizable key-value store on many Raft groups
type: application
version: 0.2.0
kubeVersion: ">=1.30.0-0"
