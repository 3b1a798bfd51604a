package kv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// acrossLevel is the level from which a transaction may have keys of several slots.
const acrossLevel = 2

// A share is what a transaction does in one slot.
type share struct {
	slot int
	txn  ops.Txn
	// guards and ops are the places of its own in the whole transaction.
	guards, ops []int
}

// A spread is a transaction whose keys are in several slots.
type spread struct {
	store *Store
	txn   *ops.Txn
	// shares are in the order in which the transaction first names their slots.
	shares []share
	places map[int]int // by slot
	// dependent is set if what it does in one slot depends on a key of another, beyond a guard.
	dependent bool
}

func (p *spread) shareOf(key []byte) *share {
	slot := ops.Slot(key)
	i, ok := p.places[slot]
	if !ok {
		i, p.places[slot] = len(p.shares), len(p.shares)
		p.shares = append(p.shares, share{slot: slot, txn: ops.Txn{Partial: p.txn.Partial, Consistency: p.txn.Consistency}})
	}
	return &p.shares[i]
}

func newSpread(s *Store, txn *ops.Txn) *spread {
	p := &spread{store: s, txn: txn, places: map[int]int{}, shares: make([]share, 0, 2)}
	for i, g := range txn.Guards {
		sh := p.shareOf(g.Key)
		sh.txn.Guards, sh.guards = append(sh.txn.Guards, g), append(sh.guards, i)
	}
	previous := -1
	for i, o := range txn.Ops {
		sh := p.shareOf(o.Key)
		sh.txn.Ops, sh.ops = append(sh.txn.Ops, o), append(sh.ops, i)
		slot := sh.slot
		if o.Kind == ops.Copy && p.shareOf(o.Value).slot != slot || o.If&ops.IfChained != 0 && i > 0 && previous != slot {
			p.dependent = true
		}
		previous = slot
	}
	return p
}

func takesTurn(txn *ops.Txn) bool { return txn.Turn != 0 || txn.Consistency == ops.InTurn }

// doAcross runs a transaction that is valid, and has keys of several slots or takes a turn.
func (s *Store) doAcross(ctx context.Context, txn *ops.Txn) (ops.Outcome, error) {
	m, err := s.currentMap(ctx)
	if err != nil {
		return ops.Outcome{}, err
	}
	if s.host.Level() < acrossLevel {
		if takesTurn(txn) {
			return ops.Outcome{}, fmt.Errorf("taking a turn needs level 2: %w", shard.ErrNeedsUpgrade)
		}
		return ops.Outcome{}, fmt.Errorf("%w, or else %w", ops.ErrCrossSlot, shard.ErrNeedsUpgrade)
	}
	if size := sizeOf(txn); size > shard.MaxCommandBytes {
		return ops.Outcome{}, fmt.Errorf("%w: it has %d bytes, and the limit is 9 MiB", ops.ErrTxnTooLarge, size)
	}
	p := newSpread(s, txn)
	for i := range p.shares {
		if sh := &p.shares[i]; !s.cluster.HasRoom(m.Find(ops.SlotKey(sh.slot)).Hosts...) && slices.ContainsFunc(sh.txn.Ops, grows) {
			return ops.Outcome{}, ops.ErrLowDisk
		}
	}
	switch {
	case txn.Writes():
	case txn.Consistency == ops.Stale:
		return p.readStale(ctx)
	case txn.Consistency == ops.InTurn:
		return p.readInTurn(ctx)
	case txn.Consistency == ops.Linearizable && txn.Turn == 0 && len(txn.Guards) == 0 && 2*len(txn.Ops) <= ops.MaxOps:
		if outcome, valid, err := p.readTwice(ctx); valid || err != nil {
			return outcome, err
		}
	}
	if p.dependent && txn.Writes() {
		return p.fetchAndStore(ctx)
	}
	parts := make([]multishard.Part, len(p.shares))
	for i := range p.shares {
		parts[i] = multishard.Part{Key: ops.SlotKey(p.shares[i].slot), Command: encodeTxn(&p.shares[i].txn, view{})}
	}
	outcome, replies, err := p.inOneRound(ctx, parts)
	if err != nil {
		return outcome, err
	}
	outcome.Results = make([]ops.Result, len(txn.Ops))
	for i, reply := range replies {
		d := newDecoder(reply)
		d.require(d.byte() == statusOK)
		outcome.Time = max(outcome.Time, d.time())
		d.require(d.upTo(ops.MaxOps) == len(p.shares[i].ops))
		for _, place := range p.shares[i].ops {
			outcome.Results[place] = d.result()
		}
		if err := d.finish(); err != nil {
			return ops.Outcome{}, fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
		}
	}
	return outcome, nil
}

func sizeOf(txn *ops.Txn) (bytes int) {
	for i := range txn.Guards {
		bytes += len(txn.Guards[i].Key)
	}
	for i := range txn.Ops {
		bytes += len(txn.Ops[i].Key) + len(txn.Ops[i].Value)
	}
	return bytes
}

// transact returns a reply for each share, or else the refusal.
func (p *spread) transact(ctx context.Context, t multishard.Transaction) (_ ops.Outcome, replies [][]byte, _ error) {
	writes := p.txn.Writes()
	if t.Turn = p.txn.Turn; writes {
		t.ID, t.SinceShard = p.txn.ID, p.txn.SinceShard
	}
	ended, err := p.store.transact(ctx, t, writes)
	outcome := ops.Outcome{Shard: ended.Shard, Index: ended.Index}
	if err != nil || !ended.Refused {
		return outcome, ended.Results, err
	}
	for i, reply := range ended.Results {
		if reply != nil && i < len(p.shares) {
			_, refusal := replyOf(reply, nil)
			err = p.earlier(err, refusal, i)
		}
	}
	return outcome, nil, err
}

// earlier chooses between the refusal so far and that of a share. As in one slot, the first guard
// that fails comes before all else.
func (p *spread) earlier(chosen, refusal error, share int) error {
	guard, isGuard := errors.AsType[*ops.GuardError](refusal)
	if places := p.shares[share].guards; isGuard && guard.Guard < len(places) {
		guard.Guard = places[guard.Guard]
	}
	first, hadGuard := errors.AsType[*ops.GuardError](chosen)
	if chosen == nil || isGuard && (!hadGuard || guard.Guard < first.Guard) {
		return refusal
	}
	return chosen
}

func (s *Store) transact(ctx context.Context, t multishard.Transaction, writes bool) (multishard.Outcome, error) {
	outcome, err := s.keys.Transact(ctx, t)
	return outcome, storeError(err, writes)
}

// storeError gives the errors that the store's callers know.
func storeError(err error, writes bool) error {
	switch {
	case errors.Is(err, shard.ErrOutcomeUnknown) && !writes:
		err = readError{err}
	case errors.Is(err, shard.ErrTooLarge) && !errors.Is(err, shard.ErrOutcomeUnknown):
		err = fmt.Errorf("%w: %w", ops.ErrTxnTooLarge, err)
	}
	return err
}

// A readError is the failure of a transaction that only reads, and so has no outcome to be unknown.
type readError struct{ error }

func (e readError) Is(target error) bool {
	return target != shard.ErrOutcomeUnknown && errors.Is(e.error, target)
}

// readEach runs a read for each share, all at once.
func (p *spread) readEach(ctx context.Context, read func(*share) ops.Txn) ([]ops.Outcome, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pending := make([]*Pending, len(p.shares))
	for i := range p.shares {
		pending[i] = p.store.Submit(ctx, read(&p.shares[i]))
	}
	outcomes, size := make([]ops.Outcome, len(p.shares)), 0
	var failure error
	for i := range pending {
		outcome, err := pending[i].Wait()
		if errors.Is(err, shard.ErrBusy) {
			outcome, err = p.store.Do(ctx, read(&p.shares[i]))
		}
		for j := range outcome.Results {
			size += len(outcome.Results[j].Value)
		}
		if err == nil && size > shard.MaxCommandBytes {
			err = ops.ErrTxnTooLarge
		}
		if outcomes[i], pending[i] = outcome, nil; err != nil && ctx.Err() == nil || failure == nil && err != nil {
			if failure = p.earlier(failure, err, i); !errors.Is(err, ops.ErrGuard) {
				cancel()
			}
		}
	}
	return outcomes, failure
}

// join puts the shares' results in their places.
func (p *spread) join(outcomes []ops.Outcome) ops.Outcome {
	whole := ops.Outcome{Results: make([]ops.Result, len(p.txn.Ops)), Shard: outcomes[0].Shard, Index: outcomes[0].Index}
	for i, outcome := range outcomes {
		whole.Time = max(whole.Time, outcome.Time)
		for j, place := range p.shares[i].ops {
			whole.Results[place] = outcome.Results[j]
		}
	}
	return whole
}

// readStale reads each slot as its nearest replica has it.
func (p *spread) readStale(ctx context.Context) (ops.Outcome, error) {
	outcomes, err := p.readEach(ctx, func(sh *share) ops.Txn { return sh.txn })
	if err != nil {
		return ops.Outcome{}, err
	}
	return p.join(outcomes), nil
}

// readTwice takes no locks and writes nothing. If no key has changed between two linearizable
// reads of them all, they had those values together at the instant between.
func (p *spread) readTwice(ctx context.Context) (_ ops.Outcome, valid bool, _ error) {
	watches := func(sh *share) []ops.Op {
		list := make([]ops.Op, len(sh.txn.Ops))
		for i, o := range sh.txn.Ops {
			list[i] = ops.Op{Kind: ops.Watch, Key: o.Key}
		}
		return list
	}
	first, err := p.readEach(ctx, func(sh *share) ops.Txn { return ops.Txn{Ops: slices.Concat(sh.txn.Ops, watches(sh))} })
	if err != nil {
		return ops.Outcome{}, false, err
	}
	second, err := p.readEach(ctx, func(sh *share) ops.Txn { return ops.Txn{Ops: watches(sh)} })
	if err != nil {
		return ops.Outcome{}, false, err
	}
	for i := range first {
		same := func(a, b ops.Result) bool { return a.N == b.N && a.Expires == b.Expires }
		if !slices.EqualFunc(first[i].Results[len(second[i].Results):], second[i].Results, same) {
			return ops.Outcome{}, false, nil
		}
	}
	return p.join(first), true, nil
}

// readInTurn ends, since only the transactions that are older can still change its keys.
func (p *spread) readInTurn(ctx context.Context) (ops.Outcome, error) {
	fetches := p.fetches()
	for i := range fetches {
		for j := range fetches[i].Ops {
			fetches[i].Ops[j].Kind = ops.Stat
		}
	}
	parts, err := p.partsOfFetches(fetches)
	if err != nil {
		return ops.Outcome{}, err
	}
	for turn := p.txn.Turn; ; {
		if turn, err = p.store.keys.Reserve(ctx, parts, turn); err != nil {
			return ops.Outcome{}, storeError(err, false)
		}
		if outcome, valid, err := p.readTwice(ctx); valid || err != nil {
			outcome.Turn = turn
			return outcome, err
		}
	}
}

// submitAcross runs the transaction on a goroutine of its own.
func (s *Store) submitAcross(ctx context.Context, txn *ops.Txn) *Pending {
	if size := sizeOf(txn); size > shard.MaxCommandBytes {
		return &Pending{err: fmt.Errorf("%w: it has %d bytes, and the limit is 9 MiB", ops.ErrTxnTooLarge, size)}
	}
	own := *txn
	own.Guards, own.Ops = slices.Clone(txn.Guards), slices.Clone(txn.Ops)
	for i := range own.Guards {
		own.Guards[i].Key = slices.Clone(own.Guards[i].Key)
	}
	for i := range own.Ops {
		own.Ops[i].Key, own.Ops[i].Value = slices.Clone(own.Ops[i].Key), slices.Clone(own.Ops[i].Value)
	}
	p := &Pending{across: make(chan struct{})}
	go func() {
		defer close(p.across)
		p.outcome, p.err = s.doAcross(ctx, &own)
	}()
	return p
}

// A Sequence keeps some transactions in the order in which they are submitted, as a pipeline needs.
// Those on one slot keep it even if the slot changes shard, and those on one shard even if some must
// wait for a lock. Wait for them in the same order. A transaction that has an ID, a turn, or keys of
// several slots, has no place in that order.
type Sequence struct {
	store  *Store
	routes *router.Map
	number uint64
}

// NewSequence returns a sequence whose first attempts are routed by m, a map of the store's key
// space. Use a new one for each batch: once a lock has held it up, its writes run one at a time.
func (s *Store) NewSequence(m *router.Map) Sequence {
	q := Sequence{store: s, routes: m}
	if s.host.Level() >= acrossLevel {
		q.number = s.passSequence(uint64(time.Now().UnixMicro()))
	}
	return q
}

// passSequence returns a number above both the last that it returned and n.
func (s *Store) passSequence(n uint64) uint64 {
	for {
		last := s.sequence.Load()
		if next := max(last, n) + 1; s.sequence.CompareAndSwap(last, next) {
			return next
		}
	}
}

// Submit is [Store.Submit].
func (q Sequence) Submit(ctx context.Context, txn ops.Txn) *Pending {
	return q.store.submit(ctx, q.routes, q.number, &txn)
}
