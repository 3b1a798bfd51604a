package cluster

import (
	"context"
	"errors"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// TypedNames is [Names] whose commands, results, queries and answers are Go values.
type TypedNames[C, R, Q, A any] struct {
	*Names
	kind shard.Kind[C, R, Q, A]
}

// BindNames returns the named shards of a kind, with its types. It costs nothing.
func BindNames[C, R, Q, A any](kind shard.Kind[C, R, Q, A], c *Cluster) TypedNames[C, R, Q, A] {
	return TypedNames[C, R, Q, A]{c.Names(kind.Name()), kind}
}

// Write has the shard of a name apply a command, once. If there is no such shard, it first
// creates one, as [Names.Create] does.
func (t TypedNames[C, R, Q, A]) Write(ctx context.Context, name string, command C) (result R, err error) {
	err = t.do(ctx, name, t.findOrCreate, func(ctx context.Context, s host.Shard) (err error) {
		result, err = host.Bind(t.kind, s).Write(ctx, command)
		return err
	})
	return result, err
}

// Read runs a linearizable query on the shard of a name. If there is none, the error is an
// [ErrNoName].
func (t TypedNames[C, R, Q, A]) Read(ctx context.Context, name string, query Q) (answer A, err error) {
	err = t.Do(ctx, name, func(ctx context.Context, s host.Shard) (err error) {
		answer, err = host.Bind(t.kind, s).Read(ctx, query)
		return err
	})
	return answer, err
}

// Shard returns a handle on the shard of a name, and creates the shard if this host finds none.
// The handle stays with that shard: once it is deleted, requests fail with [shard.ErrNotFound].
func (t TypedNames[C, R, Q, A]) Shard(ctx context.Context, name string) (host.Typed[C, R, Q, A], error) {
	id, err := t.findOrCreate(ctx, name)
	return host.Bind(t.kind, t.cluster.host.Shard(id)), err
}

// TypedKeys is [Keys] whose commands, results, queries and answers are Go values. It follows
// a split, if the state machine refuses the keys that it has given up with [router.ErrWrongRange].
type TypedKeys[C, R, Q, A any] struct {
	keys *Keys
	kind shard.Kind[C, R, Q, A]
}

// BindKeys returns the key space that has the name of a kind, with its types. It costs nothing.
func BindKeys[C, R, Q, A any](kind shard.Kind[C, R, Q, A], c *Cluster) TypedKeys[C, R, Q, A] {
	return TypedKeys[C, R, Q, A]{c.Keys(kind.Name()), kind}
}

// Write has the shard that owns the key apply a command, once.
func (t TypedKeys[C, R, Q, A]) Write(ctx context.Context, key string, command C) (result R, err error) {
	err = t.keys.Do(ctx, key, func(ctx context.Context, s host.Shard, _ router.Target) (err error) {
		if result, err = host.Bind(t.kind, s).Write(ctx, command); !errors.Is(err, multishard.ErrLocked) {
			return err
		}
		data, err := t.kind.EncodeCommand(command)
		if err == nil {
			data, err = t.keys.writeInTurn(ctx, key, data)
		}
		if err == nil {
			result, err = t.kind.DecodeResult(data)
		}
		return err
	})
	return result, err
}

// Read runs a linearizable query on the shard that owns the key.
func (t TypedKeys[C, R, Q, A]) Read(ctx context.Context, key string, query Q) (answer A, err error) {
	err = t.keys.Do(ctx, key, func(ctx context.Context, s host.Shard, to router.Target) error {
		return t.keys.readInTurn(ctx, to.Shard, multishard.Lock{Key: key}, func(ctx context.Context) (err error) {
			answer, err = host.Bind(t.kind, s).Read(ctx, query)
			return err
		})
	})
	return answer, err
}

// ReadAll is [Keys.ReadAll] with a query for each part of the keys. For the answers to cover
// them all during a split, the query must name its part, and a state machine that no longer
// has all of it must refuse.
func (t TypedKeys[C, R, Q, A]) ReadAll(ctx context.Context, start, end string, query func(from, to string) Q) ([]A, error) {
	return gather(ctx, t.keys, start, end, func(ctx context.Context, s host.Shard, to router.Target) (answer A, err error) {
		err = t.keys.readInTurn(ctx, to.Shard, multishard.Lock{Key: to.From, End: to.To, Range: true}, func(ctx context.Context) (err error) {
			answer, err = host.Bind(t.kind, s).Read(ctx, query(to.From, to.To))
			return err
		})
		return answer, err
	})
}
