package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"time"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/kv/ops"
)

// A lock is a queue of leases, whose keys share a prefix and a slot. Versions rise within a slot,
// so the lowest is the holder's. Each waiter watches only the one before it.

const (
	ticketDigits = 16
	// leaveTimeout bounds how long a waiter that gives up tries to leave the queue.
	leaveTimeout = 2 * time.Second
)

// queuePrefix keeps a name's own {tag}, so that the lock can guard the keys that have it.
func queuePrefix(name string) ([]byte, error) {
	tag := ops.Tag([]byte(name))
	if tag == nil {
		tag = []byte(name)
	}
	prefix := fmt.Appendf(nil, "lock/{%s}/%s/", tag, name)
	if ops.Tag(prefix) == nil {
		return nil, fmt.Errorf("%w: the name of a lock cannot be empty, or start with '}'", ops.ErrInvalid)
	}
	return prefix, nil
}

// Lock waits for the lock of a name, and keeps it until the lease is released or lost. Waiters
// are served in the order of their calls, and do not poll. The context bounds only the wait.
//
// The lease's key is in the slot of the name's {tag}, or else in that of the tag {name}.
func (c *Client) Lock(ctx context.Context, name string, ttl time.Duration) (*Lease, error) {
	return c.Campaign(ctx, name, nil, ttl)
}

// Campaign waits to become the leader of an election. It is Lock with a value, such as the
// caller's address, that [Client.Leaders] shows to others.
func (c *Client) Campaign(ctx context.Context, name string, value []byte, ttl time.Duration) (*Lease, error) {
	prefix, err := queuePrefix(name)
	if err != nil {
		return nil, err
	}
	for {
		ticket := fmt.Appendf(bytes.Clone(prefix), "%0*x", ticketDigits, rand.Uint64())
		l, err := c.Register(ctx, ticket, value, ttl)
		if errors.Is(err, ops.ErrInvalid) {
			return nil, err
		} else if err == nil {
			if err = l.awaitTurn(ctx, prefix); err == nil {
				return l, nil
			}
			l.end(errReleased)
		}
		// Even a Register that failed may have set the key, which would hold up the whole queue.
		leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
		_, _ = c.Do(leaving, ops.Txn{Ops: []ops.Op{{Kind: ops.Delete, Key: ticket}}}) // or else it expires
		// A waiter whose key expired, as in an outage, joins the queue again.
		if cancel(); !errors.Is(err, ErrLeaseLost) || ctx.Err() != nil {
			return nil, err
		}
	}
}

func (l *Lease) awaitTurn(parent context.Context, prefix []byte) error {
	ctx, cancel := context.WithCancel(parent)
	defer cancel()
	defer context.AfterFunc(l.held, cancel)()
	for {
		before, err := l.predecessor(ctx, prefix)
		if err == nil && before != nil {
			err = l.client.awaitAbsence(ctx, before)
		}
		switch {
		case parent.Err() != nil:
			return parent.Err()
		case l.held.Err() != nil:
			return context.Cause(l.held)
		case err == nil && before == nil:
			return nil
		case err != nil && !errors.Is(err, feed.ErrCursorLost) && !errors.Is(err, context.DeadlineExceeded):
			return err
		}
	}
}

// predecessor returns the key before the lease's in the queue, or nil if the lease is first.
func (l *Lease) predecessor(ctx context.Context, prefix []byte) ([]byte, error) {
	var before ops.Entry
	queued := false
	for e, err := range l.client.Entries(ctx, ops.Scan{Prefix: prefix, KeysOnly: true, Limit: ops.MaxPageEntries}) {
		if err != nil {
			return nil, err
		}
		queued = queued || e.Version == l.version
		if len(e.Key) == len(l.key) && e.Version < l.version && e.Version > before.Version {
			before = e
		}
	}
	if !queued {
		return nil, ErrLeaseLost
	}
	return before.Key, nil
}

func (c *Client) awaitAbsence(ctx context.Context, key []byte) error {
	w, err := c.Watch(ctx, ops.WatchRequest{Key: key, Exact: true, Initial: true, KeysOnly: true})
	if err != nil {
		return err
	}
	defer w.Close()
	listed := false
	for e, err := range w.Events(ctx) {
		// Whatever follows the listing has removed the key, or given it another version.
		if isListing := e.Type == ops.EventPut && e.Op == 0; err != nil || !isListing && (e.Type != ops.EventSynced || !listed) {
			return err
		}
		listed = true
	}
	return nil
}

// Leaders yields the present leader of an election, or holder of a lock, and then each change of
// that. An entry's Value is what its [Client.Campaign] gave, and its Version the fencing token. The
// zero Entry means that there is none. An error is the last thing that it yields.
func (c *Client) Leaders(ctx context.Context, name string) iter.Seq2[ops.Entry, error] {
	return func(yield func(ops.Entry, error) bool) {
		prefix, err := queuePrefix(name)
		var w *Watch
		if err == nil {
			w, err = c.Watch(ctx, ops.WatchRequest{Key: prefix, Initial: true})
		}
		if err != nil {
			yield(ops.Entry{}, err)
			return
		}
		defer w.Close()
		queue, synced, last := map[string]ops.Entry{}, false, uint64(0)
		for e, err := range w.Events(ctx) {
			switch {
			case err != nil:
				yield(ops.Entry{}, err)
				return
			case e.Type == ops.EventFlush:
				clear(queue)
			case e.Type == ops.EventPut && len(e.Key) == len(prefix)+ticketDigits:
				queue[string(e.Key)] = e.Entry
			default:
				delete(queue, string(e.Key))
			}
			if synced = synced || e.Type == ops.EventSynced; !synced || e.More {
				continue
			}
			if leader := oldest(queue); leader.Version != last || e.Type == ops.EventSynced {
				if last = leader.Version; !yield(leader, nil) {
					return
				}
			}
		}
	}
}

func oldest(queue map[string]ops.Entry) (first ops.Entry) {
	for e := range maps.Values(queue) {
		if first.Version == 0 || e.Version < first.Version {
			first = e
		}
	}
	return first
}
