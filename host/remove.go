package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	removeCall = "host/remove"
	// idsPerCall is how many shards one call names.
	idsPerCall = 1 << 14
)

// Remove deletes shards and their data for good. Once it returns nil, none of them can
// commit a write again, whatever hosts stop or return. That takes so many of a shard's
// voters that the rest are no quorum, on both sides of a move. When the hosts that answer
// cannot show who the voters are, as none can at level 1, it takes every host of the cluster.
//
// An error that is a [shard.ErrOutcomeUnknown] names the hosts that Remove was waiting for.
// The shards may still exist then, but the removal cannot be taken back: the hosts that have
// heard of it pass it on to the others as they return.
func (h *Host) Remove(ctx context.Context, ids ...shard.ID) error {
	if err := h.Ready(ctx); err != nil {
		return err
	}
	if slices.Contains(ids, 0) {
		return errors.New("a shard's ID cannot be zero")
	}
	r := &removal{host: h, left: slices.Clone(ids), states: map[shard.HostID]finalStates{}, named: map[shard.HostID]bool{}}
	remove := func(ctx context.Context, at shard.HostID) error { return r.removeAt(ctx, at, ids) }
	done, err := h.onHosts(ctx, h.belonging, remove, r.certain)
	if err == nil || r.certain(done) {
		return nil
	}
	return fmt.Errorf("%w: shard %d may still exist, and its removal waits for hosts %s: %w",
		shard.ErrOutcomeUnknown, r.left[0], h.nameMissing(r.hosts(), done), err)
}

type finalStates = map[shard.ID]raft.FinalState

// A removal gathers the proof that shards are gone.
type removal struct {
	host *Host

	mu sync.Mutex
	// left are the shards that lacked proof when judged hosts had reported.
	left   []shard.ID
	judged int
	states map[shard.HostID]finalStates
	// named are the hosts in the reports. Some may have joined without this host's knowledge.
	named map[shard.HostID]bool
}

func (r *removal) removeAt(ctx context.Context, at shard.HostID, ids []shard.ID) error {
	var all codec.RemovalReport
	all.States = finalStates{}
	for chunk := range slices.Chunk(ids, idsPerCall) {
		reply, err := r.host.callUntilAnswered(ctx, at, removeCall, codec.EncodeRemoval(chunk, r.host.Level() > level.First))
		if err != nil {
			return err
		}
		report, err := codec.DecodeRemovalReport(reply)
		if err != nil {
			return err
		}
		maps.Copy(all.States, report.States)
		all.Hosts = report.Hosts
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.states[at] = all.States
	for _, id := range all.Hosts {
		r.named[id] = true
	}
	return nil
}

// hosts lists every host that may have a replica.
func (r *removal) hosts() []shard.HostID {
	hosts, roster := r.host.belonging(), r.host.roster()
	r.mu.Lock()
	defer r.mu.Unlock()
	for id := range r.named {
		if _, known := roster[id]; !known {
			hosts = append(hosts, id)
		}
	}
	return hosts
}

// certain reports whether none of the shards can commit again.
func (r *removal) certain(done map[shard.HostID]bool) bool {
	if !slices.ContainsFunc(r.hosts(), func(id shard.HostID) bool { return !done[id] }) {
		return true
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.judged < len(r.states) {
		gone := make(map[shard.HostID]raft.FinalState)
		r.left, r.judged = slices.DeleteFunc(r.left, func(id shard.ID) bool {
			clear(gone)
			for at, states := range r.states {
				if s, ok := states[id]; ok {
					gone[at] = s
				}
			}
			return raft.NeverCommitsAgain(gone)
		}), len(r.states)
	}
	return len(r.left) == 0
}

func (h *Host) serveRemove(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	ids, report, err := codec.DecodeRemoval(request)
	refusal, err := h.serve(ctx, err, func(done func(error)) { h.engine.Remove(ids, done) })
	if refusal != nil || err != nil || !report {
		return refusal, err
	}
	return codec.EncodeRemovalReport(codec.RemovalReport{States: h.engine.FinalStates(ids), Hosts: h.belonging()}), nil
}

// spreadRemovals tells each peer of every removed shard, once in each run of this host.
// Otherwise a removal that reached only hosts which are not members would leave the
// shard working through some hosts and not through others.
func (h *Host) spreadRemovals() {
	told := make(map[shard.HostID]int)
	h.everyTimeout(func(ctx context.Context) {
		removed := h.engine.Removed()
		if len(removed) == 0 {
			return
		}
		for _, peer := range h.belonging() {
			if peer != h.ID() && h.engine.Live(peer) {
				told[peer] += h.tellRemoved(ctx, peer, removed[told[peer]:])
			}
		}
	})
}

// tellRemoved returns how many of the removals the peer has stored.
func (h *Host) tellRemoved(ctx context.Context, peer shard.HostID, ids []shard.ID) (stored int) {
	ctx, cancel := context.WithTimeout(ctx, callTimeouts*h.config.ElectionTimeout)
	defer cancel()
	for chunk := range slices.Chunk(ids, idsPerCall) {
		if refusal, err := h.mesh.Call(ctx, peer, removeCall, codec.EncodeRemoval(chunk, false)); err != nil || len(refusal) > 0 {
			break
		}
		stored += len(chunk)
	}
	return stored
}
