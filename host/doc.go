// Package host runs many Raft groups, called shards, in one process.
//
// [Open] a [Host] with a directory, a transport and the kinds of state machine
// that it should run. [Host.Create] makes shards, and [Host.Shard] gives a handle
// through which to write to one, read from it and change its members. A handle
// works on any host of the cluster: the host finds the leader, forwards the
// request, and retries until the context ends. A write takes effect once, however
// often it is retried.
//
// An error that is a [shard.ErrOutcomeUnknown] means that the write may have taken
// effect. Any other means that it did not.
package host
