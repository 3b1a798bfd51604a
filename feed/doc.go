// Package feed lets callers on any host follow what a state machine does.
//
// A state machine keeps a [History] in its state, and emits events into it as it applies
// commands. The history is therefore the same on every replica, and goes with the state through
// restarts, snapshots and moves. A shard records nothing until somebody watches it, and stops
// some time after the last watcher has left.
//
// A [Watcher] comes from the Watch method of a host.Shard, a cluster.Keys or a cluster.Names. It
// yields each event once, and those of one key in order. Its [Cursor] lets another watcher, on
// any host, go on from the same place. Feeds need a cluster at level 2.
package feed
