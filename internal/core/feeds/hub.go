// Package feeds brings the events of state machines to their watchers, on any host.
//
// A shard's history is part of its replicated state, and a linearizable read returns any part
// of it. All that is here only spares such reads, so losing any of it costs time and no event.
//
//	leader's host                              watching host
//	state machine ─► publisher ─── push ─────► tail ─► watchers
//	                     ▲─────── subscribe ────┘│        │
//	history ◄─────────── read ───────────────────┴────────┘
//
// A host has one tail for each shard that it watches, however many watchers there are. It tells
// every peer which shards those are, and whichever leads one pushes the new events. A tail reads
// the history only if it may have missed some, and a watcher only if it is behind its tail.
// Nothing here is part of a replica, and nothing but a read wakes one.
package feeds

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/shard"
)

// The names of the calls between hosts.
const (
	SubscribeCall = "host/feed.subscribe"
	PushCall      = "host/feed.push"
)

// Config is what a hub needs of its host.
type Config struct {
	Self            shard.HostID
	ElectionTimeout time.Duration
	// HistoryBytes is what the shards that this host watches are asked to keep.
	HistoryBytes uint64
	// Hosts returns the hosts that are live, this one included.
	Hosts func() []shard.HostID
	Call  func(ctx context.Context, to shard.HostID, name string, request []byte) ([]byte, error)
	// Read is linearizable.
	Read, Write func(ctx context.Context, id shard.ID, request []byte) ([]byte, error)
	// ReportLeading has [Publisher.SetLeading] called for a shard, in order with its other calls.
	ReportLeading func(id shard.ID)
}

// A Hub is one host's part in feeds. It has no goroutine while no host watches anything.
type Hub struct {
	config Config
	*Publisher
	life context.Context
	stop context.CancelFunc
	work sync.WaitGroup

	// mu guards the subscriptions, the tails and all their watchers.
	mu            sync.Mutex
	tails         map[shard.ID]*tail
	recentBytes   int // of all tails
	subscriptions subscriptions
}

// New returns a hub, which must be closed.
func New(config Config) *Hub {
	h := &Hub{config: config, tails: map[shard.ID]*tail{}}
	h.life, h.stop = context.WithCancel(context.Background())
	h.Publisher = newPublisher(h)
	h.subscriptions.init(h)
	return h
}

// Close ends every watcher with a [shard.ErrClosed].
func (h *Hub) Close() {
	h.mu.Lock()
	h.stop()
	for _, t := range h.tails {
		t.fail(shard.ErrClosed)
	}
	h.mu.Unlock()
	h.dropSubscribers()
	h.work.Wait()
}

// patience is how long a read may take before its watchers are told. It outlasts an election.
func (h *Hub) patience() time.Duration { return max(4*h.config.ElectionTimeout, 2*time.Second) }

// query reads a shard's history. A split's child is not found for a moment, so it tries again.
func (h *Hub) query(ctx context.Context, id shard.ID, q feedfmt.Query) (feedfmt.Page, error) {
	ctx, cancel := context.WithTimeout(ctx, h.patience())
	defer cancel()
	var notFound error
	for attempt := 0; ; attempt++ {
		answer, err := h.config.Read(ctx, id, q.Encode())
		switch {
		case err == nil:
			return feedfmt.DecodePage(answer)
		case ctx.Err() != nil && notFound != nil:
			return feedfmt.Page{}, notFound
		case !errors.Is(err, shard.ErrNotFound) || !backoff.Sleep(ctx, backoff.Delay(attempt, time.Millisecond, h.config.ElectionTimeout/4)):
			return feedfmt.Page{}, err
		}
		notFound = err
	}
}

// Head returns the end of a shard's history, and first has the shard record one if it does not.
func (h *Hub) Head(ctx context.Context, id shard.ID) (feed.Head, error) {
	const attempts = 5 // a state machine may stop its history at any time
	for attempt := 0; ; attempt++ {
		p, err := h.query(ctx, id, feedfmt.Query{})
		switch {
		case err != nil:
		case !needsRenewal(p.Status) || attempt > 0 && p.Limit != 0:
			return feed.Head{Place: placeOf(id, p.Head), State: feed.State{Generation: p.Generation}}, nil
		case attempt == attempts:
			err = fmt.Errorf("%w: the state machine does not keep its history, as during a restore", shard.ErrBusy)
		default:
			err = h.renew(ctx, id)
		}
		if err != nil {
			return feed.Head{}, fmt.Errorf("watching shard %d: %w", id, err)
		}
	}
}

// needsRenewal is also true of a history that does not record.
func needsRenewal(s feedfmt.Status) bool {
	const leastBytes = 1 << 20 // well within a log's grace, so that a small limit costs few writes
	return s.Limit == 0 || s.Head.Offset-s.Renewed > max(s.Limit/2, leastBytes)
}

func (h *Hub) renew(ctx context.Context, id shard.ID) error {
	ctx, cancel := context.WithTimeout(ctx, h.patience())
	defer cancel()
	result, err := h.config.Write(ctx, id, feedfmt.EncodeRecordCommand(h.config.HistoryBytes))
	if err == nil && len(result) > 0 {
		return errors.New("the state machine did not pass the host's command to its feed")
	}
	return err
}

func placeOf(id shard.ID, p feedfmt.Position) feed.Place {
	return feed.Place{Shard: id, Position: feed.Position(p)}
}

func eventOf(id shard.ID, r *feedfmt.Record) feed.Event {
	return feed.Event{Key: r.Key, Value: r.Value, ToAll: r.Kind == feedfmt.ForAll, Place: placeOf(id, r.End)}
}
