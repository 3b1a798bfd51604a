// Package registry makes the hosts agree, once and for all, on which shard each ID stands
// for. Nothing is founded before that, so an ID never names two Raft groups.
//
// Each ID is one instance of single-decree Paxos, and the instances of one call share
// their messages and syncs. The acceptors are all the hosts of the cluster as of some
// moment. Hosts join and leave with no quorum, so majorities of two lists of members need
// not meet. The acceptors therefore change only in a step that every host takes part in:
// see [Registry.Update]. Until then the earlier ones go on deciding.
package registry

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/shard"
)

// Config is everything that a registry depends on. No field has a default.
type Config struct {
	Self shard.HostID
	FS   vfs.FS
	// Dir is made at the first write.
	Dir string
	// Cluster returns the cluster's identity, or zero until the host is ready.
	Cluster func() uint64
	// Hosts lists those that belong to the cluster, in the order of their IDs.
	Hosts func() []shard.HostID
	Live  func(shard.HostID) bool
	// Call has a host, which may be this one, run [Registry.Serve].
	Call func(ctx context.Context, to shard.HostID, request []byte) ([]byte, error)
	// Held describes the given shards as far as this host has a replica of them, or has
	// removed them. That covers those from before the registry.
	Held func(context.Context, []shard.ID) (map[shard.ID]Claim, error)
	// AllHeld is Held for every shard. It fails while the host may still found shards
	// that are not registered.
	AllHeld func(context.Context) (map[shard.ID]Claim, error)
	// Fail is told of a failure to write, after which the registry answers nothing.
	Fail func(error)
	// Timeout is the election timeout. It paces retries, and decides nothing.
	Timeout time.Duration
}

// A Registry is one host's part in the agreement. It is safe for concurrent use.
type Registry struct {
	config Config
	store  *store
	// updating admits one Update at a time.
	updating chan struct{}

	// mu guards the rest, and orders the changes that are given to the store.
	mu        sync.Mutex
	records   recordTable
	acceptors acceptors
	// resumable is the ballot of the change that sealed this host, if no other had.
	resumable ballot
	// steps counts the steps of changes that were served, and so shows that one is under way.
	steps uint64
}

// acceptors is a host's knowledge of who decides. The zero value is nobody.
type acceptors struct {
	ballot, sealed ballot
	hosts          []shard.HostID
}

// open reports whether the host takes part in agreements.
func (a acceptors) open() bool { return a.ballot != 0 && a.sealed == a.ballot }

func (a acceptors) are(hosts []shard.HostID) bool { return a.open() && slices.Equal(a.hosts, hosts) }

// Open reads what the host has stored.
func Open(c Config) (*Registry, error) {
	r := &Registry{config: c, records: recordTable{byID: make(map[shard.ID]*record)}, updating: make(chan struct{}, 1)}
	var err error
	r.store, err = openStore(c, &r.records, &r.acceptors)
	return r, err
}

// Found makes the founders the first acceptors. Each calls it when a cluster is new, and
// can have no shard that is not registered.
func (r *Registry) Found(founders []shard.HostID) error {
	r.mu.Lock()
	if r.acceptors.sealed == 0 {
		r.setAcceptors(acceptors{ballot: 1, sealed: 1, hosts: slices.Sorted(slices.Values(founders))})
	}
	r.mu.Unlock()
	return r.store.sync()
}

// Chosen returns an ID's claim, if this host has heard that it is agreed.
func (r *Registry) Chosen(id shard.ID) (Claim, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	rec := r.records.get(id)
	return rec.claim, rec.accepted == chosen
}

// Close closes the registry's log.
func (r *Registry) Close() error { return r.store.close() }

func (r *Registry) setAcceptors(a acceptors) {
	r.acceptors = a
	r.store.putAcceptors(a)
}

func (r *Registry) set(id shard.ID, rec record) {
	if r.records.get(id) != rec {
		r.records.put(id, rec)
		r.store.put(id, rec)
	}
}
