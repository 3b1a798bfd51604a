// Package lockwait lets the packages above a host tell it that a request waited for a lock,
// so that the host can give that as a cause of slow requests.
package lockwait

import (
	"sync"
	"time"

	"github.com/rafthost/raft-host/shard"
)

// A Sink takes the waits of one host.
type Sink func(id shard.ID, waited time.Duration)

var sinks sync.Map // of *Sink, by shard.HostID

// Register makes sink the one that takes a host's waits, until the result is called.
func Register(host shard.HostID, sink Sink) (unregister func()) {
	sinks.Store(host, &sink)
	return func() { sinks.CompareAndDelete(host, &sink) }
}

// Record notes that a request on an open host of this process has just stopped waiting for a
// lock in a shard, whether or not it got the lock. Call it once for each request, with all
// of its wait. A wait too short to make a request slow is ignored, and takes no lock.
func Record(host shard.HostID, id shard.ID, waited time.Duration) {
	if sink, ok := sinks.Load(host); ok {
		(*sink.(*Sink))(id, waited)
	}
}
