package kv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A Store takes requests for any key, on any host. It is safe for concurrent
// use. A write that fails did not happen, unless its error is a
// [shard.ErrOutcomeUnknown].
type Store struct {
	cluster *cluster.Cluster
	host    *host.Host
	keys    *cluster.Keys
	db      *DB
	stop    context.CancelFunc
	sweeper sync.WaitGroup
	room    readBudget
	// sequence is the number of the last [Sequence].
	sequence atomic.Uint64
}

// NewStore returns the store of a cluster that was opened with db's [DB.Space].
// Until it is closed, it also reclaims the space of db's expired keys, and
// has its replicas build their indexes.
func NewStore(c *cluster.Cluster, db *DB) *Store {
	ctx, stop := context.WithCancel(context.Background())
	s := &Store{cluster: c, host: c.Host(), keys: c.Keys(Kind), db: db, stop: stop}
	s.room.large = make(chan struct{}, maxLargeReads)
	s.sweeper.Go(func() { s.sweep(ctx, &db.sweeps) })
	s.sweeper.Go(func() { s.buildIndexes(ctx) })
	return s
}

// Close ends the store's background work. It closes neither the cluster nor the DB.
func (s *Store) Close() error {
	s.stop()
	s.sweeper.Wait()
	return nil
}

// A Pending is a transaction under way.
type Pending struct {
	store   *Store
	ctx     context.Context
	key     string
	request []byte
	id      shard.RequestID
	sinceOf shard.ID
	logged  bool
	local   bool // this host should have a replica of the shard
	writes  bool
	oneKey  bool
	waiting bool // for a lock
	view    view // of a read that is not logged, or else only a sequence
	first   *host.Pending
	outcome ops.Outcome
	err     error
	// across, for a transaction on several slots, is closed once it has its outcome.
	across chan struct{}
}

// Submit starts a transaction, and once the cluster is ready does not block. It
// keeps nothing of txn. The context bounds the transaction to its end. The caller
// must call [Pending.Wait].
//
// Writes and [ops.Ordered] reads that are submitted on one host to one shard,
// without an ID, take effect in that order, unless the shard is split meanwhile, or
// a transaction across slots has locked a key: for that there is [Sequence]. Past the host's bounds on requests in flight,
// the error is [shard.ErrBusy].
func (s *Store) Submit(ctx context.Context, txn ops.Txn) *Pending { return s.SubmitBy(ctx, nil, txn) }

// SubmitBy is Submit with the first attempt routed by m, a map of the store's
// key space, or by the newest if m is nil. Transactions that share a map, and are
// waited for in order, keep that order in a slot even if the slot changes shard,
// though not past a lock.
func (s *Store) SubmitBy(ctx context.Context, m *router.Map, txn ops.Txn) *Pending {
	return s.submit(ctx, m, 0, &txn)
}

func (s *Store) submit(ctx context.Context, m *router.Map, sequence uint64, txn *ops.Txn) *Pending {
	slot, several, err := txn.FirstSlot()
	if err != nil {
		return &Pending{err: err}
	} else if several || takesTurn(txn) {
		return s.submitAcross(ctx, txn)
	}
	p := &Pending{}
	if txn.ID == (shard.RequestID{}) {
		p.view.sequence = sequence
	}
	if p.err = s.prepare(ctx, m, p, txn, slot); p.err == nil && !p.view.stale {
		p.first = p.submit(s.host.Shard(p.outcome.Shard))
	}
	return p
}

// Do runs a transaction. It waits out [shard.ErrBusy].
func (s *Store) Do(ctx context.Context, txn ops.Txn) (ops.Outcome, error) {
	slot, several, err := txn.FirstSlot()
	if err != nil {
		return ops.Outcome{}, err
	} else if several || takesTurn(&txn) {
		return s.doAcross(ctx, new(txn))
	}
	var p Pending
	if err := s.prepare(ctx, nil, &p, &txn, slot); err != nil {
		return ops.Outcome{}, err
	}
	defer p.end()
	for attempt := 0; ; attempt++ {
		err := p.complete()
		if !errors.Is(err, shard.ErrBusy) || errors.Is(err, shard.ErrOutcomeUnknown) {
			return p.outcome, err
		}
		if !backoff.Sleep(ctx, backoff.Delay(attempt, time.Millisecond, 100*time.Millisecond)) {
			return p.outcome, fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

func (s *Store) prepare(ctx context.Context, m *router.Map, p *Pending, txn *ops.Txn, slot int) (err error) {
	if m == nil {
		if m, err = s.currentMap(ctx); err != nil {
			return err
		}
	}
	if err := s.checkLevel(txn); err != nil {
		return err
	}
	p.store, p.ctx, p.key = s, ctx, ops.SlotKey(slot)
	p.writes = txn.Writes()
	p.logged = txn.Consistency == ops.Ordered || p.writes
	owner := m.Find(p.key)
	if !s.cluster.HasRoom(owner.Hosts...) && slices.ContainsFunc(txn.Ops, grows) {
		return ops.ErrLowDisk
	}
	p.outcome.Shard, p.local = owner.Shard, slices.Contains(owner.Hosts, s.host.ID())
	if p.logged {
		p.id, p.sinceOf = txn.ID, txn.SinceShard
	} else {
		p.oneKey = hasOneKey(txn)
		p.view = view{now: time.Now().UnixMilli(), stale: txn.Consistency == ops.Stale, room: s.room.enter(s.Cost(txn))}
	}
	if p.request = encodeTxn(txn, p.view); len(p.request) > shard.MaxCommandBytes {
		defer p.end()
		return fmt.Errorf("%w: it has %d bytes, and the limit is 9 MiB", ops.ErrTxnTooLarge, len(p.request))
	}
	return nil
}

func hasOneKey(txn *ops.Txn) bool {
	var first []byte
	n := 0
	for key := range eachLock(txn) {
		if n++; n == 1 {
			first = key
		} else if !bytes.Equal(key, first) {
			return false
		}
	}
	return true
}

func grows(o ops.Op) bool {
	return o.Kind.Writes() && o.Kind != ops.Delete && o.Kind != ops.Expire && o.Kind != ops.Renew
}

func (s *Store) currentMap(ctx context.Context) (*router.Map, error) {
	if m := s.keys.Map(); m != nil {
		return m, nil
	}
	if err := s.cluster.Ready(ctx); err != nil {
		return nil, err
	}
	if m := s.keys.Map(); m != nil {
		return m, nil
	}
	return nil, errors.New("the cluster was opened without the store's key space")
}

// Wait returns the transaction's outcome. One goroutine at a time may call it.
// The results' values must not be changed.
func (p *Pending) Wait() (ops.Outcome, error) {
	if p.across != nil {
		<-p.across
	} else if p.err == nil && p.request != nil {
		p.err = p.complete()
		p.end()
	}
	return p.outcome, p.err
}

func (p *Pending) end() {
	if p.request = nil; p.view.room != 0 {
		p.store.room.leave()
	}
}

func (p *Pending) complete() error {
	err := p.attempt(p.store.host.Shard(p.outcome.Shard))
	if !errors.Is(err, router.ErrWrongRange) {
		return err
	}
	again := *p // a copy, so that the usual p need not be on the heap
	err = p.store.keys.Do(p.ctx, p.key, func(_ context.Context, s host.Shard, to router.Target) error {
		again.outcome = ops.Outcome{Shard: to.Shard}
		return again.attempt(s)
	})
	p.outcome = again.outcome
	return err
}

func (p *Pending) submit(s host.Shard) *host.Pending {
	switch {
	case !p.logged:
		return s.SubmitRead(p.ctx, p.request)
	case p.id != shard.RequestID{}:
		id := p.id
		if p.sinceOf != p.outcome.Shard {
			id.Since = 0
		}
		return s.SubmitOnce(p.ctx, id, p.request)
	}
	return s.Submit(p.ctx, p.request)
}

func (p *Pending) attempt(s host.Shard) error {
	reply, err := p.exchange(s)
	if err != nil {
		return err
	}
	d := newDecoder(reply)
	if err := d.status(); errors.Is(err, errOverdue) && !p.logged {
		// Through the log, the read commits the time at which it runs, so no later
		// leader with a slower clock can bring the key back.
		p.logged = true
		return p.attempt(s)
	} else if errors.Is(err, errNoRoom) {
		return p.attemptLarge(s)
	} else if locked, ok := isLocked(err); ok && (!p.waiting || p.logged) {
		return p.attemptLocked(s, locked)
	} else if err != nil {
		return err
	}
	return p.decode(&d)
}

// decode reads a reply after its status.
func (p *Pending) decode(d *decoder) error {
	p.outcome.Time = d.time()
	p.outcome.Results = make([]ops.Result, d.upTo(ops.MaxOps))
	for i := range p.outcome.Results {
		p.outcome.Results[i] = d.result()
	}
	if !p.local {
		p.store.db.sizes.noteResults(p.request, p.outcome.Results)
	}
	return d.finish()
}

// attemptLarge repeats a read with no limit on its reply.
func (p *Pending) attemptLarge(s host.Shard) error {
	large := *p
	large.setView(func(v *view) { v.room = 0 })
	large.waiting = true // a wait for a lock must not take the turn of a large read
	err := p.store.room.runUnbounded(p.ctx, func() error { return large.attempt(s) })
	if locked, ok := isLocked(err); ok && !p.waiting {
		return p.attemptLocked(s, locked)
	}
	p.outcome = large.outcome
	return err
}

func (p *Pending) setView(change func(*view)) {
	d := newDecoder(p.request[1:])
	d.view()
	change(&p.view)
	p.request = append(p.view.appendTo([]byte{typeTxn}), d.Unread()...)
}

func (p *Pending) exchange(s host.Shard) ([]byte, error) {
	if p.view.stale {
		return s.ReadStale(p.ctx, p.request)
	}
	call := p.first
	if p.first = nil; call == nil {
		call = p.submit(s)
	}
	reply, err := call.Wait()
	if err == nil {
		p.outcome.Index = call.Index()
	}
	return reply, err
}

func (s *Store) one(ctx context.Context, op ops.Op) (ops.Result, error) {
	outcome, err := s.Do(ctx, ops.Txn{Ops: []ops.Op{op}})
	if err != nil {
		return ops.Result{}, err
	}
	return outcome.Results[0], nil
}

// Get reads a key linearizably, or returns [ops.ErrNotFound].
func (s *Store) Get(ctx context.Context, key []byte) (ops.Entry, error) {
	r, err := s.one(ctx, ops.Op{Kind: ops.Get, Key: key})
	if err == nil && !r.Found {
		return ops.Entry{}, ops.ErrNotFound
	}
	return ops.Entry{Key: key, Value: r.Value, Version: r.Version, Expires: r.Expires}, err
}

// Put sets a key's value, with no expiry, and returns its new version.
func (s *Store) Put(ctx context.Context, key, value []byte) (version uint64, err error) {
	r, err := s.one(ctx, ops.Op{Kind: ops.Put, Key: key, Value: value})
	return r.Version, err
}

// Delete removes a key, and reports whether it existed.
func (s *Store) Delete(ctx context.Context, key []byte) (found bool, err error) {
	r, err := s.one(ctx, ops.Op{Kind: ops.Delete, Key: key})
	return r.Found, err
}

// Increment adds n to a key's decimal value, or to zero, and returns the sum.
func (s *Store) Increment(ctx context.Context, key []byte, n int64) (int64, error) {
	r, err := s.one(ctx, ops.Op{Kind: ops.Increment, Key: key, N: n})
	return r.N, err
}
