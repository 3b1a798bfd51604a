package cluster

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
)

// Keys takes requests by key for one [Space], on any host. Its calls wait for
// the cluster to be ready. It is a [router.Directory].
type Keys struct {
	cluster *Cluster
	kind    string
	router  *router.Router
}

func newKeys(c *Cluster, kind string) *Keys {
	k := &Keys{cluster: c, kind: kind}
	k.router = router.New(k)
	return k
}

// Keys returns the space of the given kind. If the cluster has none, every call
// on it fails.
func (c *Cluster) Keys(kind string) *Keys {
	if k := c.spaces[kind]; k != nil {
		return k
	}
	return newKeys(c, kind)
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
	if err == nil && v.Maps[k.kind] == nil {
		return errNoSpace(k.kind)
	}
	return err
}

// Write applies a command, exactly once, on the shard that owns the key.
//
// Write, Read and ReadAll do not look into results, so they cannot tell that a
// shard has split a key off. In a space that is ever split, use Do and Each.
func (k *Keys) Write(ctx context.Context, key string, command []byte) (result []byte, err error) {
	err = k.Do(ctx, key, func(ctx context.Context, s host.Shard, _ router.Target) (err error) {
		result, err = s.Write(ctx, command)
		return err
	})
	return result, err
}

// Read runs a linearizable query on the shard that owns the key.
func (k *Keys) Read(ctx context.Context, key string, query []byte) (result []byte, err error) {
	err = k.Do(ctx, key, func(ctx context.Context, s host.Shard, _ router.Target) (err error) {
		result, err = s.Read(ctx, query)
		return err
	})
	return result, err
}

// ReadAll runs a linearizable query, in parallel, on every shard that owns keys
// from start up to but not including end. An empty end is no bound. The results
// are in key order, and are not of one instant.
func (k *Keys) ReadAll(ctx context.Context, start, end string, query []byte) ([][]byte, error) {
	type part struct {
		from   string
		result []byte
	}
	var mu sync.Mutex
	var parts []part
	err := k.Each(ctx, start, end, func(ctx context.Context, s host.Shard, to router.Target) error {
		result, err := s.Read(ctx, query)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			parts = append(parts, part{to.From, result})
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(parts, func(a, b part) int { return strings.Compare(a.from, b.from) })
	results := make([][]byte, len(parts))
	for i, p := range parts {
		results[i] = p.result
	}
	return results, nil
}

// A Request is any work on one shard. If the shard's answer is that it does not
// own the keys, return [router.ErrWrongRange] to be run again on the one that does.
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
		return request(ctx, k.cluster.host.Shard(to.Shard), to)
	}
}
