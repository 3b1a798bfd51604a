package redis

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	// A batch has up to freeSteps steps, or as many more as there is spare memory for at
	// stepBytes each, up to maxSteps. It also ends once it costs maxBatchCost.
	freeSteps, maxSteps = 8, 1024
	stepBytes           = 1 << 10
	maxBatchCost        = 2 << 20
	// A small command can ask for a large value, and nothing tells in advance. So
	// a batch has from minFetches to maxFetches such commands: as many as would
	// come to fetchBytes, were they like the last batch's.
	minFetches, maxFetches = 16, 128
	fetchBytes             = 4 << 20
	// smallValueBytes is not worth counting: a batch of them fills one chunk.
	smallValueBytes = chunkBytes / maxFetches
)

// A batch is the commands that have been parsed and not yet answered.
type batch struct {
	steps []step
	// plan holds the steps' operations.
	plan
	fetches, window int
	// cost is the steps' in all, and room how many more than freeSteps are charged for.
	cost, room int
	// valueBytes is the steps' in all.
	valueBytes int
	lanes      map[shard.ID]lane
	// claims is what the batch has been admitted for.
	claims []admission.Claim
}

// A step is one command's part in a batch. With an empty txn it only replies.
type step struct {
	txn   ops.Txn
	slot  int
	reply reply
	// err, if set, is the answer.
	err error
	// noRedirect says that the command is not to be redirected.
	noRedirect bool
	// onMoved, if set, is called when it is.
	onMoved func()
	shard   shard.ID
	cost    kv.Cost
	pending *kv.Pending
	// valueBytes is what is charged for its results until they are written.
	valueBytes int
}

// A lane is what a batch's steps on one shard share.
type lane struct {
	writes bool
	last   int
	// cost is that of the steps that run here.
	cost int
	// movedTo is decided once, so that no step overtakes a redirected one.
	movedTo string
	// index is where in the log the latest answered step ran.
	index uint64
}

func (st *step) runs() bool { return st.err == nil && len(st.txn.Ops)+len(st.txn.Guards) > 0 }

func (c *conn) enqueue(st step) {
	b := &c.batch
	if st.runs() {
		st.cost = c.Store.Cost(&st.txn)
	}
	if st.slot == severalSlots && st.runs() {
		c.runAlone(st)
		return
	}
	b.steps, b.cost = append(b.steps, st), b.cost+st.cost.Work
	if slices.ContainsFunc(st.txn.Ops, func(o ops.Op) bool { return o.Return || o.Kind == ops.Get || o.Kind == ops.GetRange }) {
		b.fetches++
	}
	if len(b.steps) >= maxSteps || b.fetches >= max(b.window, minFetches) || b.cost >= maxBatchCost || !c.growBatch() {
		c.runBatch()
	}
}

// runAlone runs a step on several slots. The store keeps no order between that and others, so it
// has a batch to itself. No host leads all its shards, so it is never redirected.
func (c *conn) runAlone(st step) {
	st.txn.Ops = slices.Clone(st.txn.Ops) // they may be part of the batch's plan
	c.runBatch()
	slot, _, err := st.txn.FirstSlot()
	st.slot, st.err, st.noRedirect = slot, err, true
	c.batch.steps = append(c.batch.steps, st)
	c.runBatch()
}

// growBatch reports whether the batch has room for another step.
func (c *conn) growBatch() bool {
	b := &c.batch
	if n := len(b.steps); n >= freeSteps+b.room {
		if !c.client.TakeSpare(n * stepBytes) {
			return false
		}
		b.room += n
	}
	return true
}

// dropBatch frees the buffers of a batch that is empty.
func (c *conn) dropBatch() {
	c.client.Give(c.batch.room * stepBytes)
	c.args, c.batch = nil, batch{}
}

// runBatch runs the batch and writes its replies.
func (c *conn) runBatch() {
	b := &c.batch
	if len(b.steps) == 0 {
		return
	}
	ctx, cancel := c.request()
	defer cancel()
	m := c.route(ctx)
	waited, err := c.enter(ctx)
	if waited { // a write that starts just before its time is up would have no known outcome
		ctx, cancel = c.request()
		defer cancel()
	}
	c.submit(ctx, m, err)
	// Replies are written afterwards, so that a slow reader does not use up the
	// time of the steps that need another attempt.
	outcomes := make([]ops.Outcome, len(b.steps))
	for i := range b.steps {
		if st := &b.steps[i]; st.pending != nil {
			if outcomes[i], st.err = c.await(ctx, i); st.err == nil {
				st.err = c.holdValues(st, &outcomes[i])
			}
		}
	}
	c.client.Leave(b.claims...)
	written := 0
	for i := range b.steps {
		before := len(c.w.buf)
		switch st := &b.steps[i]; {
		case st.err == nil:
			c.answer(st.reply, outcomes[i].Results, outcomes[i].Time)
		case errors.Is(st.err, ops.ErrGuard):
			c.w.nullArray()
		default:
			c.w.fail(st.err)
		}
		outcomes[i] = ops.Outcome{}
		c.releaseValues(&b.steps[i])
		written += max(len(c.w.buf)-before, 0)
		c.spill()
	}
	if b.fetches > 0 {
		b.window = min(fetchBytes/(written/b.fetches+1), maxFetches)
	}
	clear(b.steps)
	clear(b.ops)
	clear(b.lanes)
	b.steps, b.ops, b.claims, b.fetches, b.cost = b.steps[:0], b.ops[:0], b.claims[:0], 0, 0
}

// reserveReply charges for a step's expected results, and for their copy in the reply.
func (c *conn) reserveReply(st *step) error {
	size := 2 * st.cost.Reply
	if size > chunkBytes && !c.Admission.Memory.Take(size) {
		return errOverBudget
	} else if size > chunkBytes {
		st.valueBytes = size
		c.batch.valueBytes += size
	}
	return nil
}

// holdValues charges for results that were not expected, or drops them if they are
// large and the budget is spent.
func (c *conn) holdValues(st *step, outcome *ops.Outcome) error {
	size := 0
	for i := range outcome.Results {
		size += len(outcome.Results[i].Value)
	}
	st.pending = nil // it has the results too
	switch {
	case size <= max(smallValueBytes, st.valueBytes):
		return nil
	case c.batch.valueBytes+size > chunkBytes && c.Admission.Memory.Exceeded():
		if *outcome = (ops.Outcome{}); st.txn.Writes() {
			return fmt.Errorf("%w: the host has no memory for the reply", shard.ErrOutcomeUnknown)
		}
		return errOverBudget
	}
	st.valueBytes += size
	c.batch.valueBytes += size
	c.Admission.Memory.Add(size)
	return nil
}

func (c *conn) releaseValues(st *step) {
	if st.valueBytes > 0 {
		c.batch.valueBytes -= st.valueBytes
		c.Admission.Memory.Add(-st.valueBytes)
	}
}

func (c *conn) answer(r reply, results []ops.Result, now int64) {
	for i := range results {
		if results[i].Err != 0 && !r.nested {
			c.w.fail(results[i].Err)
			return
		}
	}
	r.write(&c.w, results, now)
}

// route sorts the steps into lanes, or redirects them, by the map that it returns.
func (c *conn) route(ctx context.Context) *router.Map {
	b := &c.batch
	if b.lanes == nil {
		b.lanes = map[shard.ID]lane{}
	}
	var m *router.Map
	for i := range b.steps {
		st := &b.steps[i]
		if m == nil && st.runs() {
			m, st.err = c.shardMap(ctx)
		}
		if !st.runs() {
			continue
		}
		st.shard = m.Find(ops.SlotKey(st.slot)).Shard
		l, seen := b.lanes[st.shard]
		if !seen && c.Redirect {
			l.movedTo = c.leaderElsewhere(ctx, st.shard)
		}
		// A split's child may be led from here before the map has it. The parent's
		// leader would send the client straight back, so this host forwards.
		if l.movedTo != "" {
			if local := c.Store.LocalShard(st.slot); local != 0 && local != st.shard {
				l.movedTo = ""
			}
		}
		b.lanes[st.shard] = l
	}
	for i := range b.steps {
		st := &b.steps[i]
		if !st.runs() {
			continue
		}
		l := b.lanes[st.shard]
		if l.movedTo == "" || st.noRedirect {
			l.writes, l.last, l.cost = l.writes || st.txn.Writes(), i, l.cost+st.cost.Work
			b.lanes[st.shard] = l
		} else if st.err = moved(st.slot, l.movedTo); st.onMoved != nil {
			st.onMoved()
		}
	}
	return m
}

// enter waits until the whole batch is admitted. A write that the host refused in the
// middle of one could not be tried again, since later ones may have run.
func (c *conn) enter(ctx context.Context) (waited bool, err error) {
	b := &c.batch
	for id, l := range b.lanes {
		if l.cost > 0 {
			b.claims = append(b.claims, admission.Claim{Shard: id, Cost: l.cost})
		}
	}
	if len(b.claims) == 0 || c.client.TryEnter(b.claims...) {
		return false, nil
	}
	ctx, stop := c.untilClientLeaves(ctx)
	defer stop()
	if err = c.client.Enter(ctx, b.claims...); err != nil {
		b.claims = b.claims[:0]
	}
	return true, err
}

// submit starts the steps, all in one sequence so that they stay in order,
// unless the batch was refused.
func (c *conn) submit(ctx context.Context, m *router.Map, refusal error) {
	b, submit := &c.batch, func(ctx context.Context, txn ops.Txn) *kv.Pending { return c.Store.SubmitBy(ctx, m, txn) }
	if len(b.steps) > 1 && m != nil {
		submit = c.Store.NewSequence(m).Submit
	}
	for i := range b.steps {
		st := &b.steps[i]
		if !st.runs() {
			continue
		}
		if st.err = refusal; refusal == nil {
			st.err = c.reserveReply(st)
		}
		if st.err != nil {
			continue
		}
		if b.lanes[st.shard].writes { // a read must see the writes before it and none after
			st.txn.Consistency = ops.Ordered
		}
		st.pending = submit(ctx, st.txn)
	}
}

func (c *conn) await(ctx context.Context, i int) (ops.Outcome, error) {
	st := &c.batch.steps[i]
	l := c.batch.lanes[st.shard]
	outcome, err := st.pending.Wait()
	switch {
	case err == nil && !l.writes && (outcome.Shard != st.shard || outcome.Index < l.index):
		// The read before this one needed another attempt, and so came later.
		outcome, err = c.Store.Do(ctx, st.txn)
	case noRoom(err) && (!l.writes || l.last == i): // nothing has overtaken it
		outcome, err = c.Store.Do(ctx, st.txn)
	}
	if !l.writes {
		l.index = max(l.index, outcome.Index)
		c.batch.lanes[st.shard] = l
	}
	return outcome, err
}

func noRoom(err error) bool {
	return err != nil && !errors.Is(err, shard.ErrOutcomeUnknown) && (errors.Is(err, shard.ErrBusy) || errors.Is(err, ops.ErrOverloaded))
}

// shardMap waits for the host to be ready.
func (s *Server) shardMap(ctx context.Context) (*router.Map, error) {
	if m := s.keys.Map(); m != nil {
		return m, nil
	}
	if err := s.Cluster.Ready(ctx); err != nil {
		return nil, fmt.Errorf("the host is still founding or joining its cluster: %w", err)
	}
	return s.keys.Map(), nil
}
