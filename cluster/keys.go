package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/cluster/internal/coordinator"
	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/kinds"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// Keys takes requests by key for one [Space], on any host. Its calls wait for
// the cluster to be ready. It is a [router.Directory].
type Keys struct {
	cluster *Cluster
	kind    string
	router  *router.Router
	space   *Space
	// coordinator is nil unless the space has transactions.
	coordinator *coordinator.Coordinator
}

func newKeys(c *Cluster, s Space) *Keys {
	k := &Keys{cluster: c, kind: s.Kind, space: &s}
	k.router = router.New(k)
	if s.Transactions != nil {
		k.coordinator = coordinator.New(coordinator.Config{Host: c.host, Log: c.log, Directory: k, Tracker: s.Transactions, Patience: 2 * c.controller.Tick})
	}
	return k
}

// Keys returns the space of the given kind. If the cluster has none, every call
// on it fails.
func (c *Cluster) Keys(kind string) *Keys {
	if k := c.spaces[kind]; k != nil {
		return k
	}
	return newKeys(c, Space{Kind: kind})
}

// AddSpace creates the shards of a key space that is in [Config.Spaces], but that the
// cluster was not founded with. Every host must list it by then. AddSpace does nothing
// if the cluster has the space, so every host may call it at every start, before
// [Cluster.Ready]. Otherwise it needs what [Names.Create] needs, and fails as that does.
func (c *Cluster) AddSpace(ctx context.Context, kind string) error {
	k := c.spaces[kind]
	if k == nil {
		return fmt.Errorf("the key space %q is not in Config.Spaces", kind)
	}
	if v, err := c.directory.Await(ctx); err != nil || v.Maps[kind] != nil {
		return err
	}
	return c.lifecycle.AddSpace(ctx, kind, k.space.Splits)
}

// Map returns this host's map of the space, or nil until the cluster is ready.
// It costs an atomic load, and returns the same pointer until the map changes.
func (k *Keys) Map() *router.Map {
	if v := k.cluster.directory.View(); v != nil {
		return v.Maps[k.kind]
	}
	return nil
}

// Refresh looks for a newer map now. The host does so anyway every few seconds.
func (k *Keys) Refresh(ctx context.Context) error {
	if err := k.ready(ctx); err != nil {
		return err
	}
	return k.cluster.directory.Refresh(ctx)
}

func (k *Keys) ready(ctx context.Context) error {
	v, err := k.cluster.directory.Await(ctx)
	if err == nil && directory.Replacing(v.State, k.kind) {
		// This host may have missed the news that the space is restored.
		if k.cluster.directory.FetchLatest(ctx) != nil || directory.Replacing(k.cluster.directory.View().State, k.kind) {
			return ErrRestoring
		}
	}
	if err != nil || v.Maps[k.kind] != nil {
		return err
	}
	// This host may have missed the news that the space was added.
	if k.space.Machine != nil && k.cluster.directory.FetchLatest(ctx) == nil && k.Map() != nil {
		return nil
	}
	return errNoSpace(k.kind)
}

// checked turns a result that refuses a key into [router.ErrWrongRange] or [multishard.ErrLocked].
func (k *Keys) checked(result []byte, err error) ([]byte, error) {
	refuses := k.space.WrongRange
	if refuses == nil {
		refuses = func(result []byte) bool { return k.isTyped(result, router.ErrWrongRange) }
	}
	if err == nil && refuses(result) {
		return nil, router.ErrWrongRange
	}
	if err == nil && k.coordinator != nil && k.isTyped(result, multishard.ErrLocked) {
		return nil, multishard.ErrLocked
	}
	return result, err
}

// isTyped leaves the results of a state machine over raw bytes alone. They may
// be users' data that looks like a refusal, and a write would then run twice.
func (k *Keys) isTyped(result []byte, reason shard.Rejection) bool {
	const searched = 64 // A rejection begins with its reason.
	if !bytes.Contains(result[:min(len(result), searched)], []byte(reason)) || !kinds.Declared(k.kind) {
		return false
	}
	_, err := shard.Kind[struct{}, struct{}, struct{}, struct{}]{}.DecodeAnswer(result)
	return errors.Is(err, reason)
}

// Write applies a command, exactly once, on the shard that owns the key.
//
// Write and Read follow a split, if the state machine refuses the keys that it has
// given up in a way that [Space.WrongRange] knows.
func (k *Keys) Write(ctx context.Context, key string, command []byte) (result []byte, err error) {
	err = k.Do(ctx, key, func(ctx context.Context, s host.Shard, _ router.Target) (err error) {
		if result, err = k.checked(s.Write(ctx, command)); errors.Is(err, multishard.ErrLocked) {
			result, err = k.checked(k.writeInTurn(ctx, key, command))
		}
		return err
	})
	return result, err
}

// Read runs a linearizable query on the shard that owns the key.
func (k *Keys) Read(ctx context.Context, key string, query []byte) (result []byte, err error) {
	err = k.Do(ctx, key, func(ctx context.Context, s host.Shard, to router.Target) error {
		return k.readInTurn(ctx, to.Shard, multishard.Lock{Key: key}, func(ctx context.Context) (err error) {
			result, err = k.checked(s.Read(ctx, query))
			return err
		})
	})
	return result, err
}

// ReadAll runs a linearizable query, in parallel, on every shard that owns keys
// from start up to but not including end. An empty end is no bound. The results
// are in key order, and are not of one instant.
//
// The query does not say which keys it expects, so a shard that has just been split
// answers for fewer. In a space that is ever split, use Each or [TypedKeys.ReadAll].
func (k *Keys) ReadAll(ctx context.Context, start, end string, query []byte) ([][]byte, error) {
	return gather(ctx, k, start, end, func(ctx context.Context, s host.Shard, _ router.Target) ([]byte, error) {
		return k.checked(s.Read(ctx, query))
	})
}

// gather returns, in key order, what read gives for each part of some keys.
func gather[T any](ctx context.Context, k *Keys, start, end string, read func(context.Context, host.Shard, router.Target) (T, error)) ([]T, error) {
	var mu sync.Mutex
	parts := map[string]T{}
	err := k.Each(ctx, start, end, func(ctx context.Context, s host.Shard, to router.Target) error {
		result, err := read(ctx, s, to)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			parts[to.From] = result
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	results := make([]T, 0, len(parts))
	for _, from := range slices.Sorted(maps.Keys(parts)) {
		results = append(results, parts[from])
	}
	return results, nil
}

// A Request is any work on one shard. If the shard's answer is that it does not
// own the keys, return [router.ErrWrongRange] to be run again on the one that does.
// After [multishard.ErrLocked] it is run again on the same shard.
type Request func(ctx context.Context, s host.Shard, to router.Target) error

// Do runs a request on the shard that owns the key.
func (k *Keys) Do(ctx context.Context, key string, request Request) error {
	if err := k.ready(ctx); err != nil {
		return err
	}
	return k.router.Do(ctx, key, k.send(request))
}

// Each runs a request, in parallel, on the shards that [router.Router.Each] names.
func (k *Keys) Each(ctx context.Context, start, end string, request Request) error {
	if err := k.ready(ctx); err != nil {
		return err
	}
	ctx, finish := k.cluster.host.Span(ctx, "fan_out")
	err := k.router.Each(ctx, start, end, k.send(request))
	finish(err)
	return err
}

func (k *Keys) send(request Request) router.Send {
	return func(ctx context.Context, to router.Target) error {
		s := k.cluster.host.Shard(to.Shard)
		err := request(ctx, s, to)
		if k.coordinator != nil && errors.Is(err, multishard.ErrLocked) {
			return k.WhileLocked(ctx, to.Shard, func() error { return request(ctx, s, to) })
		}
		return err
	}
}
