package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	// minLeaseTTL leaves time for a renewal.
	minLeaseTTL = 100 * time.Millisecond
	// registerAttempts is how many slow writes show that a lease could not be kept alive.
	registerAttempts = 8
)

// ErrLeaseLost is the cause with which a lease ends unless it was released.
var ErrLeaseLost = errors.New("the lease is lost")

var errReleased = fmt.Errorf("the lease was released: %w", context.Canceled)

// A Lease is a key that the client keeps alive: a registration, a lock or a leadership. It is
// renewed three times in its time to live, which changes neither its version nor any watcher's
// events. If the client dies, the key expires. It is safe for concurrent use.
type Lease struct {
	client  *Client
	key     []byte
	version uint64
	held    context.Context
	end     context.CancelCauseFunc
}

// Register sets a key, in place of any value that it has, and keeps it alive until the lease is
// released. The context bounds only this call. The cluster must be at level 2. It fails if writes
// keep taking over half the time to live.
func (c *Client) Register(ctx context.Context, key, value []byte, ttl time.Duration) (*Lease, error) {
	if ttl < minLeaseTTL {
		return nil, fmt.Errorf("%w: a lease's time to live must be at least %v", ops.ErrInvalid, minLeaseTTL)
	}
	// The Renew changes nothing, but a cluster that could not renew the key refuses it.
	create := ops.Txn{Ops: []ops.Op{
		{Kind: ops.Put, Key: key, Value: value, Expiry: ops.After(ttl)}, {Kind: ops.Renew, Key: key, Expiry: ops.After(ttl)},
	}}
	l, txn := &Lease{client: c, key: bytes.Clone(key)}, create
	for range registerAttempts {
		sent := time.Now()
		outcome, err := c.Do(ctx, txn)
		switch {
		case errors.Is(err, ops.ErrGuard):
			txn = create
			continue
		case errors.Is(err, ops.ErrInvalid) && strings.Contains(err.Error(), "unknown kind of operation"):
			return nil, fmt.Errorf("a host is too old for leases: %w", shard.ErrNeedsUpgrade)
		case err != nil:
			return nil, err
		}
		if l.version = outcome.Results[0].Version; time.Since(sent) <= ttl/2 {
			l.held, l.end = context.WithCancelCause(c.links.life)
			go l.keepAlive(sent, ttl)
			return l, nil
		}
		// It waited for an election, say, so little of its time is certain. Another Put would
		// make an event, and cost a waiter its place in the queue.
		txn = l.renewal(ttl)
	}
	return nil, fmt.Errorf("a time to live of %v is too short, since writes keep taking over half of it", ttl)
}

func (l *Lease) renewal(ttl time.Duration) ops.Txn {
	return ops.Txn{Guards: []ops.Guard{l.Guard()}, Ops: []ops.Op{{Kind: ops.Renew, Key: l.key, Expiry: ops.After(ttl)}}}
}

// keepAlive counts a lease's time from before the request that gave it, and gives up a tenth
// early. So the holder knows of a loss before another can take its place, unless it is paused.
func (l *Lease) keepAlive(renewed time.Time, ttl time.Duration) {
	for l.held.Err() == nil {
		select {
		case <-time.After(time.Until(renewed.Add(ttl / 3))):
		case <-l.held.Done():
			return
		}
		ctx, cancel := context.WithDeadline(l.held, renewed.Add(ttl-ttl/10))
		sent, err := l.renew(ctx, ttl)
		if cancel(); err != nil {
			l.end(fmt.Errorf("%w: %s", ErrLeaseLost, err.Error()))
		}
		renewed = sent
	}
}

// renew gives each attempt only part of the time, in case its host is frozen or cut off.
func (l *Lease) renew(ctx context.Context, ttl time.Duration) (sent time.Time, err error) {
	for attempt := 0; ; attempt++ {
		sent = time.Now()
		try, cancel := context.WithTimeout(ctx, max(ttl/4, time.Second))
		_, err = l.client.Do(try, l.renewal(ttl))
		cancel()
		switch {
		case err == nil:
			return sent, nil
		case errors.Is(err, ops.ErrGuard):
			return sent, errors.New("its key has expired, or was changed or deleted")
		case errors.Is(err, ErrDenied) || remote.Pause(ctx, attempt) != nil:
			return sent, fmt.Errorf("it could not be renewed in time: %w", err)
		}
	}
}

// Key returns the lease's key, which must not be changed.
func (l *Lease) Key() []byte { return l.key }

// Token returns the fencing token, which is the key's version. It stays the same for as long as the
// lease lasts, and each later holder of the same lock or leadership has a higher one. Give it to an
// outside resource with each request, and have that refuse one below the highest that it has seen.
//
// Forcing a shard that has lost its quorum breaks that rule: the tokens of lost writes are given out again.
func (l *Lease) Token() uint64 { return l.version }

// Guard returns a guard that lets a transaction run only while the lease is held.
func (l *Lease) Guard() ops.Guard { return ops.Guard{Key: l.key, Test: ops.HasVersion, N: l.version} }

// Context returns a context that ends when the lease is lost or released, or the client closed.
// After a loss, its [context.Cause] is an [ErrLeaseLost].
func (l *Lease) Context() context.Context { return l.held }

// Release stops the renewals, and deletes the key if it is still the lease's. After an error
// the key expires by itself.
func (l *Lease) Release(ctx context.Context) error {
	l.end(errReleased)
	_, err := l.client.Do(ctx, ops.Txn{Guards: []ops.Guard{l.Guard()}, Ops: []ops.Op{{Kind: ops.Delete, Key: l.key}}})
	if errors.Is(err, ops.ErrGuard) {
		return nil
	}
	return err
}
