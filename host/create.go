package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/registry"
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

// Create makes shards on their voters' hosts, with shared syncs. It returns once each is
// stored on a majority of its voters, and on all that are live, or is known to be running.
//
// An ID stands for one shard, for good. The first call has a majority of the cluster's hosts
// agree on its Spec, and a call with another is refused with [shard.ErrIDTaken]. Any host may
// repeat a call, even after the shards have moved, so an application can make it at every
// start. A repeat needs no such majority. At level 1 there is no agreement, and a second Spec
// is refused only if a live host already has a replica of the first.
//
// After a [shard.ErrOutcomeUnknown] the shards may exist, and the same call finishes the work.
// After any other error this call has made none of them.
func (h *Host) Create(ctx context.Context, specs ...Spec) error {
	if err := h.Ready(ctx); err != nil {
		return err
	}
	all, err := h.checkSpecs(ctx, specs)
	if err != nil || len(all) == 0 {
		return h.withNames(err)
	}
	if !h.ids.inUse() {
		if err = h.create(ctx, all, h.planByProbing); !errors.Is(err, errUnregistered) {
			return err
		}
		// The level rose during the call, which may have founded some replicas by then.
		if err := h.poll(ctx, func() (bool, error) { return h.ids.inUse(), nil }); err != nil {
			return mayExist(err)
		}
		if err = h.create(ctx, all, h.planByRegistry); err != nil && !errors.Is(err, shard.ErrOutcomeUnknown) {
			return mayExist(err)
		}
		return err
	}
	return h.create(ctx, all, h.planByRegistry)
}

func mayExist(err error) error {
	return fmt.Errorf("%w: the shards may exist: %w", shard.ErrOutcomeUnknown, err)
}

// checkSpecs fills in the default voters, and drops repeats.
func (h *Host) checkSpecs(ctx context.Context, specs []Spec) ([]codec.NewShard, error) {
	var named []shard.HostID
	for _, s := range specs {
		named = append(named, s.Voters...)
	}
	roster, founders := h.awaitRoster(ctx, named), h.Founders()
	all, at := make([]codec.NewShard, 0, len(specs)), make(map[shard.ID]int, len(specs))
	for _, given := range specs {
		s := codec.NewShard{ID: given.ID, Kind: given.Kind, Params: given.Params, Voters: given.Voters}
		if len(s.Voters) == 0 {
			s.Voters = founders
		}
		if err := engine.CheckSpec(s); err != nil {
			return nil, err
		}
		for _, v := range s.Voters {
			if _, known := roster[v]; !known {
				return nil, fmt.Errorf("shard %d: %w %v", s.ID, shard.ErrUnknownHost, v)
			}
		}
		if i, twice := at[s.ID]; !twice {
			at[s.ID], all = len(all), append(all, s)
		} else if (engine.Holding{Spec: all[i]}).Check(s) != nil {
			return nil, fmt.Errorf("%w: shard %d is given twice, with different specs", shard.ErrIDTaken, s.ID)
		}
	}
	return all, nil
}

// A planner decides what is left to do for some shards, and founds none. It is told which of
// them this host has a replica of.
type planner func(ctx context.Context, specs []codec.NewShard, held map[shard.ID]engine.Holding) (*founding, error)

func (h *Host) create(ctx context.Context, specs []codec.NewShard, plan planner) error {
	holdings, err := h.holdings(ctx, idsOf(specs))
	if err != nil {
		return mayExist(err)
	}
	held := make(map[shard.ID]engine.Holding, len(holdings))
	for _, holding := range holdings {
		held[holding.Spec.ID] = holding
	}
	for _, s := range specs {
		if holding, ok := held[s.ID]; ok {
			if err := holding.Check(s); err != nil {
				return h.withNames(err)
			}
		}
	}
	f, err := plan(ctx, specs, held)
	if err == nil {
		err = f.run(ctx)
	} else if ctx.Err() != nil || errors.Is(err, shard.ErrClosed) {
		err = mayExist(err)
	}
	return h.withNames(err)
}

func idsOf(specs []codec.NewShard) []shard.ID {
	ids := make([]shard.ID, len(specs))
	for i, s := range specs {
		ids[i] = s.ID
	}
	return ids
}

// planByRegistry founds a shard only from the spec that the hosts have agreed on.
func (h *Host) planByRegistry(ctx context.Context, specs []codec.NewShard, _ map[shard.ID]engine.Holding) (*founding, error) {
	agreed, err := h.agree(ctx, specs)
	if err != nil {
		return nil, err
	}
	f := newFounding(h)
	for _, s := range specs {
		c, ok := agreed[s.ID]
		if !ok {
			f.await(s)
			continue
		}
		wanted := registry.ClaimOf(s)
		if difference := compareClaims(c, wanted); difference != "" {
			return nil, fmt.Errorf("%w: shard %d %s", shard.ErrIDTaken, s.ID, difference)
		}
		switch s.Limits = c.Limits; {
		case c.Imported != s.Imported:
			f.await(s) // only Import has the data to found it with
		case c.Origin == registry.Running && (s.Imported == 0 || c.Order != wanted.Order):
		case c.Order == wanted.Order:
			f.found(s)
		default:
			f.await(s) // founders that differ on the order would differ on their replica IDs
		}
	}
	return f, nil
}

// agree returns the chosen claim to each ID, which is the spec's unless another came first.
// It proposes none that could not be carried out, since that would use the ID up: a shard
// whose first voters have mostly left is missing from the result unless it exists.
func (h *Host) agree(ctx context.Context, specs []codec.NewShard) (map[shard.ID]registry.Claim, error) {
	agreed, proposed, roster := make(map[shard.ID]registry.Claim, len(specs)), make(map[shard.ID]registry.Claim), h.roster()
	var fresh []codec.NewShard
	var orphans []shard.ID
	for _, s := range specs {
		if c, ok := h.ids.Chosen(s.ID); ok {
			agreed[s.ID] = c
		} else if majority(s.Voters, roster) {
			s.Limits = h.engine.NewShardLimits()
			proposed[s.ID], fresh = registry.ClaimOf(s), append(fresh, s)
		} else {
			orphans = append(orphans, s.ID)
		}
	}
	if err := h.checkKinds(ctx, fresh); err != nil {
		return nil, err
	}
	maps.Copy(agreed, h.ids.Look(ctx, orphans))
	outcome, err := h.ids.register(ctx, proposed)
	maps.Copy(agreed, outcome)
	return agreed, err
}

// compareClaims says how the shard that has an ID differs from the wanted one, if it does.
func compareClaims(c, wanted registry.Claim) string {
	switch {
	case c.Origin == registry.Removed:
		return "was removed, and an ID is never used again"
	case c.Origin == registry.Child:
		return fmt.Sprintf("is a child of shard %d", c.Parent)
	case c.Kind != wanted.Kind:
		return "is of another kind"
	case c.Params != wanted.Params:
		return "has other parameters"
	case wanted.Imported != 0 && c.Imported != wanted.Imported:
		return "was not imported from this snapshot"
	case c.Voters != 0 && c.Voters != wanted.Voters:
		return "was created on other voters"
	}
	return ""
}

const kindsCall = "host/kinds"

// checkKinds refuses a spec if one of its live voters cannot run it.
func (h *Host) checkKinds(ctx context.Context, specs []codec.NewShard) error {
	needs := make(map[shard.HostID]map[string]shard.ID)
	for _, s := range specs {
		for _, v := range s.Voters {
			if needs[v] == nil {
				needs[v] = make(map[string]shard.ID)
			}
			needs[v][s.Kind] = s.ID
		}
	}
	check := func(ctx context.Context, at shard.HostID) error {
		for kind, id := range needs[at] {
			if has, err := h.callUntilAnswered(ctx, at, kindsCall, []byte(kind)); err != nil {
				return err
			} else if len(has) == 0 {
				return fmt.Errorf("shard %d: no state machine of kind %q is registered", id, kind)
			}
		}
		return nil
	}
	hosts := slices.Collect(maps.Keys(needs))
	_, err := h.onHosts(ctx, func() []shard.HostID { return hosts }, check, h.heardEnough(hosts))
	return err
}

// serveKinds answers with one byte if this host has the kind of state machine.
func (h *Host) serveKinds(_ context.Context, _ shard.HostID, kind []byte) ([]byte, error) {
	if h.engine.HasKind(string(kind)) {
		return []byte{1}, nil
	}
	return nil, nil
}

// heardEnough is for a question to the live hosts. Just after its start a host cannot yet
// tell which those are, so it waits for all until a few heartbeats have passed.
func (h *Host) heardEnough(hosts []shard.HostID) func(map[shard.HostID]bool) bool {
	return func(done map[shard.HostID]bool) bool {
		return len(done) >= len(hosts) || time.Since(h.ids.opened) > h.config.ElectionTimeout/2
	}
}
