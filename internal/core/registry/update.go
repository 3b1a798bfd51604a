package registry

import (
	"context"
	"errors"
	"slices"

	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

var errNotAll = errors.New("not every host has taken part")

// Update makes the hosts that now belong to the cluster the acceptors, unless they are.
// It needs every one of them:
//
//  1. Each is sealed: it stops promising and accepting, and registers the shards that it holds.
//  2. Each is given the records of all, merged.
//  3. Each is opened as one of the new acceptors.
//
// So the earlier acceptors decide nothing once the new ones can, and any one of the new
// knows all that a majority of the earlier did, but for those that were expelled. Of two
// updates at once, the higher ballot wins. One that is cut short is undone, or else made again.
func (r *Registry) Update(ctx context.Context) error {
	select {
	case r.updating <- struct{}{}:
		defer func() { <-r.updating }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	hosts, got, err := r.gather(ctx)
	if err != nil {
		return err
	}
	var highest ballot
	needed := false
	for _, reply := range got {
		a := acceptorsFromWire(reply.GetAcceptors())
		highest, needed = max(highest, a.sealed), needed || !a.are(hosts) || a.ballot != got.newestAcceptors().ballot
	}
	if !needed {
		return nil
	}
	u := update{r, hosts, highest.next()}
	if err := u.sealAndMerge(ctx); err != nil {
		_, _ = u.step(context.WithoutCancel(ctx), stepResume) // a host that stays sealed updates again
		return err
	}
	_, err = u.step(ctx, stepOpen)
	return err
}

// gather waits briefly until every host answers, and knows of the same hosts. Nothing
// is sealed before then, so a host that is down costs the others nothing.
func (r *Registry) gather(ctx context.Context) ([]shard.HostID, replies, error) {
	ctx, cancel := context.WithTimeout(ctx, r.config.Timeout)
	defer cancel()
	for {
		hosts := r.config.Hosts()
		got := r.ask(ctx, hosts, func(shard.HostID) bool { return true }, toAll(&wire.RegistryRequest{Step: stepLook}))
		if len(got) < len(hosts) {
			return nil, nil, errNotAll
		}
		differs := func(h shard.HostID) bool { return !slices.Equal(sets.Convert[shard.HostID](got[h].GetHosts()), hosts) }
		if !slices.ContainsFunc(hosts, differs) {
			return hosts, got, nil
		}
		if err := pause(ctx, r.config.Timeout/50); err != nil {
			return nil, nil, err
		}
	}
}

type update struct {
	registry *Registry
	hosts    []shard.HostID
	ballot   ballot
}

func (u update) step(ctx context.Context, step uint32) (replies, error) {
	return u.ask(ctx, toAll(&wire.RegistryRequest{Step: step, Ballot: uint64(u.ballot), Hosts: sets.Convert[uint64](u.hosts)}))
}

func (u update) ask(ctx context.Context, request func(shard.HostID) []byte) (replies, error) {
	r := u.registry
	// A host that has just joined may answer calls before its first heartbeat arrives.
	grace, cancel := context.WithTimeout(ctx, r.config.Timeout)
	defer cancel()
	got := r.ask(ctx, u.hosts, func(h shard.HostID) bool { return grace.Err() == nil || r.config.Live(h) }, request)
	if len(got) < len(u.hosts) {
		return nil, errNotAll
	}
	return got, nil
}

func (u update) sealAndMerge(ctx context.Context) error {
	got, err := u.step(ctx, stepSeal)
	var size uint64
	for _, reply := range got {
		size = max(size, reply.GetSize())
	}
	for part, parts := uint64(0), size/idsPerRequest+1; part < parts && size > 0 && err == nil; part++ {
		err = u.mergePart(ctx, part, parts)
	}
	return err
}

// mergePart gives each host what it lacks of one part of the IDs.
func (u update) mergePart(ctx context.Context, part, parts uint64) error {
	lists, err := u.ask(ctx, toAll(&wire.RegistryRequest{Step: stepList, Ballot: uint64(u.ballot), Part: part, Parts: parts}))
	if err != nil {
		return err
	}
	merged := make(map[shard.ID]record)
	for _, list := range lists {
		for _, w := range list.GetRegistrations() {
			id, rec := recordFromWire(w)
			merged[id] = merged[id].merge(rec)
		}
	}
	_, err = u.ask(ctx, func(h shard.HostID) []byte {
		has := make(map[shard.ID]bool)
		for _, w := range lists[h].GetRegistrations() {
			id, rec := recordFromWire(w)
			has[id] = rec == merged[id]
		}
		q := &wire.RegistryRequest{Step: stepMerge}
		for id, rec := range merged {
			if !has[id] {
				q.Registrations = append(q.Registrations, recordToWire(id, rec))
			}
		}
		return marshal(q)
	})
	return err
}

// Maintainer returns a function to call once every election timeout. It updates the
// acceptors when they are out of date and every host is live.
func (r *Registry) Maintainer() func(context.Context) {
	var waited int
	var seen uint64
	return func(ctx context.Context) {
		hosts := r.config.Hosts()
		r.mu.Lock()
		current, steps := r.acceptors.are(hosts), r.steps
		r.mu.Unlock()
		if waited++; current || steps != seen || slices.ContainsFunc(hosts, func(h shard.HostID) bool { return !r.config.Live(h) }) {
			waited, seen = 0, steps
		}
		// The hosts take turns, so that they do not overtake one another.
		if waited > 2*slices.Index(hosts, r.config.Self) {
			_ = r.Update(ctx) // it is tried again
		}
	}
}
