package coordinator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/shard"
)

const (
	// The shards that have transactions are looked at so many times within the patience.
	looksPerPatience = 4
	// maxSettling bounds the transactions that a host settles at once, and maxSettled those that it remembers.
	maxSettling, maxSettled = 4096, 1024
)

// A Doubt is a transaction whose outcome a shard did not hear from its caller.
type Doubt struct {
	ID    string
	Shard shard.ID
	// Keys are the first few that it has locked there.
	Keys [][]byte
	// Since is when it was found overdue.
	Since time.Time
	// Cause says why it cannot be settled, until it is.
	Cause string
	// Settled is when that was, and Committed how.
	Settled   time.Time
	Committed bool
}

// A settler finishes the transactions that this host's replicas have had for too long. Any number
// of hosts may do so at once, and beside a caller that is only slow.
type settler struct {
	c *Coordinator

	mu sync.Mutex
	// overdue has the records that the last look found, by shard.
	overdue  map[shard.ID]map[txnfmt.ID]*overdue
	settling int
	settled  []Doubt
}

type overdue struct {
	Doubt
	busy bool
}

// A watch is what is known of one period in which a shard has had transactions.
type watch struct {
	period uint64
	// newest is the number of its newest record at each of the last few looks.
	newest []uint64
}

// Run looks for overdue transactions until the context ends.
func (c *Coordinator) Run(ctx context.Context) {
	watches := map[shard.ID]*watch{}
	for peers.Sleep(ctx, c.Host, c.Patience/looksPerPatience) {
		busy := c.Tracker.Busy()
		maps.DeleteFunc(watches, func(id shard.ID, w *watch) bool { return busy[id] != w.period })
		c.settler.keepOnly(watches)
		// A shard that was idle since the last look cannot have an old record, so it is not asked.
		due := slices.Collect(maps.Keys(watches))
		looking, cancel := context.WithTimeout(ctx, c.Patience/looksPerPatience)
		peers.Each(looking, due, func(ctx context.Context, id shard.ID) { c.settler.look(ctx, id, watches[id]) })
		cancel()
		for id, period := range busy {
			if watches[id] == nil {
				watches[id] = &watch{period: period}
			}
		}
	}
}

func (s *settler) keepOnly(watches map[shard.ID]*watch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.overdue, func(id shard.ID, _ map[txnfmt.ID]*overdue) bool { return watches[id] == nil })
}

// list reads this host's replica, which needs no quorum.
func (s *settler) list(ctx context.Context, id shard.ID, upTo uint64) (records []txnfmt.Summary, newest uint64, err error) {
	for q := (txnfmt.Request{Op: txnfmt.List, UpTo: upTo}); ; q.After = records[len(records)-1].Number {
		answer, err := s.c.Host.Shard(id).ReadStale(ctx, q.Append(txnfmt.Begin(32)))
		if err != nil {
			return nil, 0, err
		}
		l, err := txnfmt.DecodeListing(answer)
		if records = append(records, l.Records...); err != nil || !l.More || len(l.Records) == 0 {
			return records, l.Newest, err
		}
	}
}

// look goes by this host's own timer, so no shard's clock can delay it.
func (s *settler) look(ctx context.Context, id shard.ID, w *watch) {
	var upTo uint64
	if len(w.newest) == looksPerPatience-1 {
		upTo = w.newest[0]
	}
	records, newest, err := s.list(ctx, id, upTo)
	if err != nil {
		return // the next look tries again
	}
	w.newest = append(w.newest[max(len(w.newest)-looksPerPatience+2, 0):], newest)
	// If there are more than can be settled at once, those that are stuck must not always come first.
	rand.Shuffle(len(records), func(i, j int) { records[i], records[j] = records[j], records[i] })

	s.mu.Lock()
	defer s.mu.Unlock()
	found := map[txnfmt.ID]*overdue{}
	for _, record := range records {
		o := s.overdue[id][record.ID]
		if o == nil {
			o = &overdue{Doubt: doubtOf(id, record)}
		}
		if record.State != txnfmt.Prepared {
			o.Keys, o.Cause = nil, ""
		}
		if found[record.ID] = o; !o.busy && s.settling < maxSettling {
			s.start(o, record)
		}
	}
	if s.overdue == nil {
		s.overdue = map[shard.ID]map[txnfmt.ID]*overdue{}
	}
	s.overdue[id] = found
}

func doubtOf(id shard.ID, record txnfmt.Summary) Doubt {
	d := Doubt{ID: fmt.Sprintf("%016x", record.Nonce), Shard: id, Since: time.Now(), Cause: "its shards are being asked for their votes"}
	for _, name := range record.Locks {
		d.Keys = append(d.Keys, []byte(name))
	}
	return d
}

// start is called with the mutex held.
func (s *settler) start(o *overdue, record txnfmt.Summary) {
	doubt := o.Doubt
	if o.busy = s.c.background.start(4*s.c.Patience, func(ctx context.Context) {
		err := s.settle(ctx, doubt, record)
		s.mu.Lock()
		defer s.mu.Unlock()
		if o.busy, o.Cause, s.settling = false, "", s.settling-1; err != nil {
			o.Cause = withoutUnknown(err)
		}
	}); o.busy {
		s.settling++
	}
}

// SettleAll settles every transaction that this host's replicas have, however young.
func (c *Coordinator) SettleAll(ctx context.Context) ([]Doubt, error) {
	// All are listed first, since settling one shard's record settles the others'.
	var doubts []Doubt
	var records []txnfmt.Summary
	for _, id := range slices.Sorted(maps.Keys(c.Tracker.Busy())) {
		listed, _, err := c.settler.list(ctx, id, math.MaxUint64)
		if err != nil {
			return nil, err
		}
		for _, record := range listed {
			doubts, records = append(doubts, doubtOf(id, record)), append(records, record)
		}
	}
	var settled []Doubt
	outcomes := map[txnfmt.Attempt]verdict{}
	for i, record := range records {
		v, err := c.settler.conclude(ctx, doubts[i].Shard, record)
		if err != nil {
			return nil, err
		}
		if v.changed {
			outcomes[record.Attempt] = v
		}
		if d := doubts[i]; record.State == txnfmt.Prepared {
			d.Cause, d.Settled, d.Committed = "", time.Now(), outcomes[record.Attempt].committed
			settled = append(settled, d)
		}
	}
	return settled, nil
}

// Doubts returns the transactions that block keys on this host, and those that it has lately settled.
func (c *Coordinator) Doubts() []Doubt {
	s := &c.settler
	s.mu.Lock()
	defer s.mu.Unlock()
	doubts := slices.Clone(s.settled)
	for _, found := range s.overdue {
		for _, o := range found {
			if o.Keys != nil && o.Cause != "" {
				doubts = append(doubts, o.Doubt)
			}
		}
	}
	return doubts
}

func (s *settler) settle(ctx context.Context, d Doubt, record txnfmt.Summary) error {
	v, err := s.conclude(ctx, d.Shard, record)
	if v.changed {
		d.Cause, d.Settled, d.Committed = "", time.Now(), v.committed
		s.c.Log.Info("Settled a transaction whose caller did not", "transaction", d.ID, "shard", d.Shard, "committed", v.committed)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.settled = append(s.settled[max(len(s.settled)-maxSettled+1, 0):], d)
	}
	return err
}

// A verdict is what came of settling. Unless it changed a shard's vote into an outcome, somebody
// else was quicker, and committed says nothing.
type verdict struct{ changed, committed bool }

// conclude takes one shard's record as far as it can.
func (s *settler) conclude(ctx context.Context, id shard.ID, record txnfmt.Summary) (verdict, error) {
	own := []group{{id, []txnfmt.Part{{Key: record.First}, {Key: record.Last}}}}
	tell := func(op txnfmt.Op) answer {
		return s.c.ask(ctx, own, func(g group) txnfmt.Request {
			q := g.request(op, record.Attempt)
			q.UpTo = record.Number
			return q
		})[0]
	}
	if record.State == txnfmt.Waiting || record.State == txnfmt.Held {
		return verdict{}, tell(txnfmt.Drop).err
	}
	// This host's replica may be behind. After a split the next look finds both halves.
	vote := tell(txnfmt.Inquire)
	if vote.Status != txnfmt.OK && vote.Status != txnfmt.Committed {
		return verdict{}, vote.err
	}
	home := vote
	if home.Keys == nil {
		home = s.inquire(ctx, record.Attempt, []txnfmt.Part{{Key: record.Home}})[0]
	}
	switch {
	case home.err != nil:
		return verdict{}, home.err
	case home.Status != txnfmt.None:
		return s.decide(ctx, record.Attempt, home.Keys)
	case vote.Status == txnfmt.Committed: // the home has forgotten it, so every shard has committed
		return verdict{}, tell(txnfmt.Forget).err
	}
	aborted := tell(txnfmt.Abort)
	return verdict{changed: aborted.Status == txnfmt.OK}, aborted.err
}

// inquire leaves time to act on the votes of those that do answer.
func (s *settler) inquire(ctx context.Context, a txnfmt.Attempt, parts []txnfmt.Part) []answer {
	ctx, cancel := context.WithTimeout(ctx, 3*s.c.Patience/2)
	defer cancel()
	return s.c.deliver(ctx, parts, func(g group) txnfmt.Request { return g.request(txnfmt.Inquire, a) })
}

// decide collects the votes on an attempt, and tells its shards what follows from them.
//
// A shard that has forgotten a committed attempt also answers "no". By then every shard has
// committed it, so the abort that follows changes nothing.
func (s *settler) decide(ctx context.Context, a txnfmt.Attempt, keys []string) (verdict, error) {
	parts := make([]txnfmt.Part, len(keys))
	for i, key := range keys {
		parts[i] = txnfmt.Part{Index: i, Key: key}
	}
	sortByKey(parts)
	votes, yes := s.inquire(ctx, a, parts), 0
	for _, vote := range votes {
		yes += vote.Parts
	}
	d := decision{op: txnfmt.Abort, ending: &ending{Attempt: a}}
	switch {
	case find(votes, txnfmt.Committed) != nil || allAre(votes, txnfmt.OK) && yes >= len(keys) && yes > 0:
		if d.op = txnfmt.Commit; len(resultsOf(votes)) == len(keys) {
			d.results = txnfmt.Kept(resultsOf(votes))
		}
	case find(votes, txnfmt.None) == nil:
		return verdict{}, cmp.Or(firstError(votes), errors.New("its shards have votes for too few of its parts"))
	}
	told := s.c.deliver(ctx, parts, d.requestFor)
	v, err := verdict{find(told, txnfmt.OK) != nil, d.op == txnfmt.Commit}, firstError(told)
	if v.committed && err == nil {
		d.op = txnfmt.Forget
		err = firstError(s.c.deliver(ctx, parts, d.requestFor))
	}
	return v, err
}
