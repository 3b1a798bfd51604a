// Package kv is a sharded, replicated key-value store on a [cluster.Cluster].
//
// A [DB] holds all of one host's replicas in one Pebble database. A [Store]
// takes reads, writes, transactions and scans on any host. Package [ops] has
// the operations, limits and refusals.
package kv
