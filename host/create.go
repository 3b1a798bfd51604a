package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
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
	hosts := func() []shard.HostID { return slices.Collect(maps.Keys(requests)) }
	create := func(ctx context.Context, to shard.HostID) error {
		for _, request := range requests[to] {
			if refusal, err := h.callUntilAnswered(ctx, to, createCall, request); err != nil {
				return err
			} else if len(refusal) > 0 {
				return errors.New(string(refusal))
			}
		}
		return nil
	}
	_, err := h.onHosts(ctx, hosts, create, func(done map[shard.HostID]bool) bool {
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

func (h *Host) serveCreate(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	specs, err := codec.DecodeSpecs(request)
	return h.serve(ctx, err, func(done func(error)) { h.engine.Create(specs, done) })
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
