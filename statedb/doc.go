// Package statedb keeps the state of an application's shards on disk, in ordered tables
// of Go values. The application writes only Apply and Query: see [Logic]. This package
// does commits, syncs, snapshots, restores, splits and the deletion of replicas.
//
// All of a host's shards share one Pebble database, so an idle shard costs no file,
// goroutine or buffer, and one flush syncs them all. Each command is a transaction: if
// it fails, it leaves nothing.
//
// Open a [DB], declare each [Table], and make a kind of state machine with [NewKind], or
// with [NewRangeKind] for a key space of package cluster.
package statedb
