package engine

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"unicode/utf8"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// CheckSpec returns an error unless a shard can be created from the spec.
func CheckSpec(s codec.NewShard) error {
	_, err := raft.FirstConfig(s.Voters)
	switch {
	case s.ID == 0:
		return errors.New("a shard's ID cannot be zero")
	case s.Kind == "" || len(s.Kind) > 255 || !utf8.ValidString(s.Kind):
		err = errors.New("a kind is 1 to 255 bytes of UTF-8")
	case len(s.Params) > MaxParamsBytes:
		err = fmt.Errorf("parameters of %d bytes are %w: the limit is %d", len(s.Params), shard.ErrTooLarge, MaxParamsBytes)
	case s.Limits.Level > raft.FeatureLevel:
		err = fmt.Errorf("its level is %d, and this release supports %d", s.Limits.Level, raft.FeatureLevel)
	}
	if err != nil {
		return fmt.Errorf("shard %d: %w", s.ID, err)
	}
	return nil
}

// NewShardLimits returns the limits that this host proposes for a new shard.
func (e *Engine) NewShardLimits() codec.Limits {
	return codec.Limits{Level: 1, MaxClients: e.config.MaxClients, MaxResultBytes: e.config.MaxResultBytes}
}

// HasKind reports whether the host can run a kind of state machine.
func (e *Engine) HasKind(kind string) bool { return e.config.Factories[kind] != nil }

// Create makes this host's replicas of new shards. It skips those that exist or
// have existed. When all are durable it calls done, on a worker, with the first
// error. If the engine stops first, done is never called.
func (e *Engine) Create(specs []codec.NewShard, done func(error)) {
	e.onEachWorker(done, func(w *worker) (first error) {
		for _, s := range specs {
			if e.workerFor(s.ID) != w {
				continue
			}
			if err := w.replicas.create(s); first == nil {
				first = err
			}
		}
		return first
	})
}

func (rs *replicaTable) create(s codec.NewShard) error {
	c := &rs.w.engine.config
	if err := CheckSpec(s); err != nil {
		return err
	}
	if held, ok := rs.holding(s.ID); ok {
		return held.Check(s)
	}
	first, _ := raft.FirstConfig(s.Voters)
	self, ok := first.On(c.Host)
	m := rs.get(s.ID)
	switch {
	case !ok || rs.tombstones[s.ID] != nil:
		return nil
	case c.Factories[s.Kind] == nil:
		return fmt.Errorf("shard %d: no state machine of kind %q is registered", s.ID, s.Kind)
	case m == nil:
		m = rs.add(s.ID, self.Replica)
	case m.Raft().Self != self.Addr || !m.Running() || m.Spec().Kind != "":
		return nil
	}
	// A request of level 1 leaves the limits to each founder.
	limits := cmp.Or(s.Limits, rs.w.engine.NewShardLimits())
	first.Level = limits.Level
	m.Bootstrap(codec.ShardSpec{Kind: s.Kind, Params: s.Params, MaxClients: limits.MaxClients, MaxResultBytes: limits.MaxResultBytes}, first)
	rs.w.touch(m)
	rs.w.waker.wakeSoon(m)
	return nil
}

// A Holding is what a host can tell of a shard's spec from its own replica.
type Holding struct {
	// Spec has no Voters if the members have changed since the shard began.
	Spec codec.NewShard
	// Started is set if the log has gone past its origin, so that the shard has had a leader.
	Started bool
	// Removed is set, and Spec has only its ID, if the shard was removed as a whole.
	Removed bool
}

// Check refuses a spec that is not the held shard's. The order of the voters is not compared.
func (h Holding) Check(s codec.NewShard) error {
	var difference string
	switch held := h.Spec; {
	case h.Removed:
		difference = "was removed, and an ID is never used again"
	case held.Kind != s.Kind:
		difference = fmt.Sprintf("is of kind %q, not %q", held.Kind, s.Kind)
	case !bytes.Equal(held.Params, s.Params):
		difference = "has other parameters"
	case s.Imported != 0 && held.Imported != s.Imported:
		difference = "was not imported from this snapshot"
	case held.Voters != nil && !slices.Equal(slices.Sorted(slices.Values(held.Voters)), slices.Sorted(slices.Values(s.Voters))):
		difference = fmt.Sprintf("was created on voters %v", held.Voters)
	default:
		return nil
	}
	return fmt.Errorf("%w: shard %d %s", shard.ErrIDTaken, s.ID, difference)
}

func (rs *replicaTable) holding(id shard.ID) (Holding, bool) {
	h, m := Holding{Spec: codec.NewShard{ID: id}}, rs.peek(id)
	if m == nil || m.Log().Last() == 0 {
		h.Removed = rs.tombstones[id].final()
		return h, h.Removed
	}
	spec, config := m.Spec(), m.Log().Config()
	h.Spec.Kind, h.Spec.Params, h.Started = spec.Kind, spec.Params, m.Log().Last() > raft.Origin.Index
	h.Spec.Imported = spec.Imported
	h.Spec.Limits = codec.Limits{Level: config.Level, MaxClients: spec.MaxClients, MaxResultBytes: spec.MaxResultBytes}
	// A recovery keeps the index of a configuration, but drops members from it.
	if config.Index == raft.Origin.Index && int(config.Next) == len(config.Members)+1 {
		for _, member := range config.Members {
			h.Spec.Voters = append(h.Spec.Voters, member.Host)
		}
	}
	return h, true
}

// Holdings calls done with those of the shards that this host has a log of, or has removed.
// With nil for ids it lists them all. If the engine stops first, done is never called.
func (e *Engine) Holdings(ids []shard.ID, done func([]Holding)) {
	var all []Holding
	list := func(w *worker) []shard.ID {
		if ids == nil {
			return slices.AppendSeq(w.replicas.ids(), maps.Keys(w.replicas.tombstones))
		}
		return slices.DeleteFunc(slices.Clone(ids), func(id shard.ID) bool { return e.workerFor(id) != w })
	}
	e.forShards(list, func(w *worker, id shard.ID) {
		if h, ok := w.replicas.holding(id); ok {
			all = append(all, h)
		}
	}, func() { done(all) })
}
