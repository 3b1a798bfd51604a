package host

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/net/mesh"
	"github.com/rafthost/raft-host/shard"
)

// A Spec describes a new shard.
type Spec struct {
	// ID is not zero, and was never used before.
	ID shard.ID
	// Kind names the state machine in [Config.Machines].
	Kind string
	// Params, of at most 64 KiB, is given to the state machine's factory.
	Params []byte
	// Voters are the shard's first members. The default is the founders.
	Voters []shard.HostID
}

const (
	createCall = "host/create"
	removeCall = "host/remove"

	// callBytes is about how much of a long list goes in one call.
	callBytes = 1 << 20
	// specBytes is about what a spec takes besides its kind and parameters.
	specBytes = 64
)

// Create makes shards on their voters' hosts, with shared syncs. It returns once
// each is stored on a majority of its voters, and on all that are live.
//
// Any host may call it, any number of times, even after the shards have moved, so
// an application can call it at every start. All calls must give the same Spec
// for an ID.
func (h *Host) Create(ctx context.Context, specs ...Spec) error {
	if err := h.Ready(ctx); err != nil {
		return err
	}
	var named []shard.HostID
	for _, s := range specs {
		named = append(named, s.Voters...)
	}
	roster, founders := h.awaitRoster(ctx, named), h.Founders()
	all, byHost := make([]codec.Spec, len(specs)), make(map[shard.HostID][]codec.Spec)
	for i, s := range specs {
		if len(s.Voters) == 0 {
			s.Voters = founders
		}
		all[i] = codec.Spec(s)
		if err := engine.CheckSpec(all[i]); err != nil {
			return h.withNames(err)
		}
		for _, v := range s.Voters {
			if belongs, known := roster[v]; !known {
				return fmt.Errorf("shard %d: %w %v", s.ID, shard.ErrUnknownHost, v)
			} else if belongs {
				byHost[v] = append(byHost[v], all[i])
			}
		}
	}
	requests := make(map[shard.HostID][][]byte)
	for id, specs := range byHost {
		requests[id] = encodeSpecs(specs)
	}
	var orphans []shard.ID
	all = slices.DeleteFunc(all, func(s codec.Spec) bool {
		orphan := !majority(s.Voters, roster)
		if orphan {
			orphans = append(orphans, s.ID)
		}
		return orphan
	})
	err := h.callAll(ctx, createCall, requests, func(done map[shard.HostID]bool) bool {
		return !slices.ContainsFunc(all, func(s codec.Spec) bool { return !majority(s.Voters, done) })
	})
	// A shard whose first voters have mostly left can only exist already.
	for i := 0; err == nil && i < len(orphans); i++ {
		if _, err = h.Shard(orphans[i]).Status(ctx); err != nil {
			err = fmt.Errorf("most of the shard's first voters have left the cluster: %w", err)
		}
	}
	return err
}

func majority(hosts []shard.HostID, in map[shard.HostID]bool) bool {
	side := shard.Side{Voters: len(hosts)}
	for _, h := range hosts {
		if in[h] {
			side.Reachable++
		}
	}
	return side.HasMajority()
}

func encodeSpecs(specs []codec.Spec) (requests [][]byte) {
	for len(specs) > 0 {
		n := 0
		for size := 0; n < len(specs) && size < callBytes; n++ {
			size += specBytes + len(specs[n].Kind) + len(specs[n].Params)
		}
		requests, specs = append(requests, codec.EncodeSpecs(specs[:n])), specs[n:]
	}
	return requests
}

// Remove deletes shards and their data for good. It returns once a majority of the
// cluster's hosts have done so, and all that are live. A host that is down deletes
// its replica when it hears from one of those that was a member too; if every member
// is down, call Remove again later.
func (h *Host) Remove(ctx context.Context, ids ...shard.ID) error {
	if err := h.Ready(ctx); err != nil {
		return err
	}
	if slices.Contains(ids, 0) {
		return errors.New("a shard's ID cannot be zero")
	}
	var chunks [][]byte
	for chunk := range slices.Chunk(ids, callBytes/specBytes) {
		chunks = append(chunks, codec.EncodeShards(chunk))
	}
	requests := make(map[shard.HostID][][]byte)
	for id, belongs := range h.roster() {
		if belongs {
			requests[id] = chunks
		}
	}
	// Without a majority, it may be this host that is cut off.
	return h.callAll(ctx, removeCall, requests, func(done map[shard.HostID]bool) bool { return len(done) > len(requests)/2 })
}

// callAll makes each host's calls, with retries. It returns once the hosts that
// are done are enough, and the rest are not live.
func (h *Host) callAll(ctx context.Context, name string, requests map[shard.HostID][][]byte, enough func(map[shard.HostID]bool) bool) error {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	var mu sync.Mutex
	done := make(map[shard.HostID]bool)
	for id, calls := range requests {
		wg.Go(func() {
			for _, request := range calls {
				if err := h.callUntilAnswered(ctx, id, name, request); err != nil {
					cancel(h.withNames(fmt.Errorf("host %v: %w", id, err)))
					return
				}
			}
			mu.Lock()
			defer mu.Unlock()
			done[id] = true
		})
	}
	err := h.poll(ctx, func() (bool, error) {
		mu.Lock()
		defer mu.Unlock()
		for id := range requests {
			if !done[id] && h.engine.Live(id) {
				return false, nil
			}
		}
		return enough(done), nil
	})
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (h *Host) callUntilAnswered(ctx context.Context, to shard.HostID, name string, request []byte) error {
	return h.poll(ctx, func() (bool, error) {
		refusal, err := h.mesh.Call(ctx, to, name, request)
		if err == nil && len(refusal) > 0 {
			return true, errors.New(string(refusal))
		}
		if _, ok := errors.AsType[*mesh.HandlerError](err); ok || errors.Is(err, mesh.ErrUnreachable) {
			return false, nil
		}
		return true, err
	})
}

func (h *Host) serveCreate(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	specs, err := codec.DecodeSpecs(request)
	return h.serve(ctx, err, func(done func(error)) { h.engine.Create(specs, done) })
}

func (h *Host) serveRemove(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	ids, err := codec.DecodeShards(request)
	return h.serve(ctx, err, func(done func(error)) { h.engine.Remove(ids, done) })
}

// serve replies with the text of a refusal, and keeps errors for what is worth a retry.
func (h *Host) serve(ctx context.Context, err error, start func(done func(error))) ([]byte, error) {
	if err == nil {
		err = h.await(ctx, start)
	}
	if err == nil || ctx.Err() != nil || errors.Is(err, shard.ErrClosed) {
		return nil, err
	}
	return []byte(err.Error()), nil
}
