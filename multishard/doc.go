// Package multishard is the contract by which the shards of a key space take part in atomic
// writes, and in reads of one instant. Package statedb keeps it for you, and package cluster has
// the calls: see cluster.Keys.Transact.
//
// A state machine of your own implements [Machine], keeps a [Participant] as part of its
// replicated state, and offers it each command and query first. Before it runs any other request
// it asks [Participant.Blocks], and if so refuses with [ErrLocked].
package multishard
