// Package coordinator runs transactions across the shards of one key space, and finishes those
// whose callers have died. docs/architecture.md describes the protocol.
package coordinator

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// Config describes a key space on one host.
type Config struct {
	Host      *host.Host
	Log       *slog.Logger
	Directory router.Directory
	Tracker   *multishard.Tracker
	// Patience is about how long a shard holds a lock before it asks for the outcome. It decides nothing.
	Patience time.Duration
}

// A Coordinator is safe for concurrent use. It keeps nothing that must survive a crash.
type Coordinator struct {
	Config
	clock  atomic.Uint64
	outbox outbox
	turns  turns
	// silent has the shards that have left a request unanswered, until they answer one.
	silent     sync.Map
	refreshing chan struct{}
	settler    settler
	background background
}

// New returns a coordinator, which must be closed.
func New(cfg Config) *Coordinator {
	c := &Coordinator{Config: cfg, refreshing: make(chan struct{}, 1)}
	c.outbox.c, c.turns.c, c.settler.c = c, c, c
	c.background.ctx, c.background.stop = context.WithCancel(context.Background())
	return c
}

// Close sends the decisions that wait, briefly, and ends all work.
func (c *Coordinator) Close() {
	c.outbox.flush(true)
	c.background.close(c.Patience / 10)
}

// now returns the time in microseconds, or if that is no later, one more than it last did.
func (c *Coordinator) now() uint64 {
	for {
		last := c.clock.Load()
		if now := max(uint64(time.Now().UnixMicro()), last+1); c.clock.CompareAndSwap(last, now) {
			return now
		}
	}
}

// catchUp moves the clock past a shard's floor, which a host with a faster clock has raised.
func (c *Coordinator) catchUp(floor uint64) {
	for last := c.clock.Load(); last < floor && !c.clock.CompareAndSwap(last, floor); {
		last = c.clock.Load()
	}
}

// newID is of the age of a reserved turn, unless that is zero.
func (c *Coordinator) newID(turn uint64) txnfmt.ID {
	if turn == 0 {
		turn = c.now()
	}
	return txnfmt.ID{Born: turn, Nonce: max(rand.Uint64(), 1)}
}

// refresh looks for a map to replace a stale one. Callers that wait together share one look.
func (c *Coordinator) refresh(ctx context.Context, stale *router.Map) {
	select {
	case c.refreshing <- struct{}{}:
		defer func() { <-c.refreshing }()
		if c.Directory.Map() == stale {
			_ = c.Directory.Refresh(ctx) // the caller tries again either way
		}
	case <-ctx.Done():
	}
}

// A group is the parts that one shard owns, in the order of their keys.
type group struct {
	shard shard.ID
	parts []txnfmt.Part
}

func sortByKey(parts []txnfmt.Part) {
	slices.SortFunc(parts, func(a, b txnfmt.Part) int { return strings.Compare(a.Key, b.Key) })
}

// groupsOf takes parts that are sorted.
func groupsOf(m *router.Map, parts []txnfmt.Part) (groups []group) {
	for len(parts) > 0 {
		owner, n := m.Find(parts[0].Key), 1
		for n < len(parts) && owner.Contains(parts[n].Key) {
			n++
		}
		groups, parts = append(groups, group{owner.Shard, parts[:n]}), parts[n:]
	}
	return groups
}

func (g group) isHome() bool {
	return slices.ContainsFunc(g.parts, func(p txnfmt.Part) bool { return p.Index == 0 })
}

func (g group) request(op txnfmt.Op, a txnfmt.Attempt) txnfmt.Request {
	return txnfmt.Request{Op: op, Attempt: a, First: g.parts[0].Key, Last: g.parts[len(g.parts)-1].Key}
}

// An answer is what became of a request to a group's shard. After an error its status is Invalid.
type answer struct {
	group
	txnfmt.Reply
	index uint64
	err   error
}

var (
	errNoParticipant = errors.New("the shard's state machine did not answer as a multishard.Participant does")
	errNoMap         = errors.New("this host has no map of the key space yet")
)

// ask sends a request to each group, and waits for them all. Decisions that wait for those shards ride along.
func (c *Coordinator) ask(ctx context.Context, groups []group, request func(group) txnfmt.Request) []answer {
	type call struct {
		*host.Pending
		riders []decision
	}
	began, calls, command := time.Now(), make([]call, len(groups)), txnfmt.Begin(256)
	start := len(command)
	for i, g := range groups {
		q := request(g)
		if command = command[:start]; q.Op >= txnfmt.Probe {
			calls[i].Pending = c.Host.Shard(g.shard).SubmitRead(ctx, q.Append(command))
			continue
		}
		calls[i].riders = c.outbox.takeRiders(g.shard)
		command = q.Append(appendDecisions(command, calls[i].riders))
		calls[i].Pending = c.Host.Shard(g.shard).Submit(ctx, command)
	}
	answers := make([]answer, len(groups))
	for i, call := range calls {
		result, err := call.Wait()
		in := txnfmt.NewReader(result)
		c.outbox.delivered(call.riders, &in, err, true)
		a := answer{group: groups[i], Reply: in.Reply(), index: call.Index(), err: err}
		if err == nil && (in.Err() != nil || a.Status == txnfmt.Invalid) {
			a.Reply, a.err = txnfmt.Reply{}, fmt.Errorf("%w: shard %d: %w", shard.ErrOutcomeUnknown, a.shard, errNoParticipant)
		} else if err != nil && time.Since(began) >= c.Patience/2 {
			c.silent.Store(a.shard, nil)
		}
		c.turns.announce(a.shard, a.Next)
		answers[i] = a
	}
	return answers
}

// deliver is ask for a request that may be repeated. It follows splits, until the context ends.
func (c *Coordinator) deliver(ctx context.Context, parts []txnfmt.Part, request func(group) txnfmt.Request) (answers []answer) {
	for attempt := 0; ; attempt++ {
		m := c.Directory.Map()
		if m == nil { // a restore imports a new key space's shards, with their votes, before it maps them
			return append(answers, answer{err: errNoMap})
		}
		var again []answer
		for _, a := range c.ask(ctx, groupsOf(m, parts), request) {
			if a.Status == txnfmt.WrongRange || errors.Is(a.err, shard.ErrBusy) {
				again = append(again, a)
			} else {
				answers = append(answers, a)
			}
		}
		if len(again) == 0 {
			return answers
		}
		c.refresh(ctx, m)
		parts = nil
		expired := !backoff.Sleep(ctx, backoff.Delay(attempt, time.Millisecond, c.Patience/8))
		for _, a := range again {
			if parts = append(parts, a.parts...); expired {
				answers = append(answers, answer{group: a.group, err: fmt.Errorf("shard %d: %w while its keys have no known owner", a.shard, ctx.Err())})
			}
		}
		if expired {
			return answers
		}
	}
}

// awaitSilent returns once each shard that was silent has answered a read. A transaction that took
// locks elsewhere meanwhile would keep them for as long as the silence lasts.
func (c *Coordinator) awaitSilent(ctx context.Context, groups []group) error {
	for _, g := range groups {
		if _, silent := c.silent.Load(g.shard); !silent || len(groups) == 1 {
			continue
		}
		probe := g.request(txnfmt.Probe, txnfmt.Attempt{})
		if _, err := c.Host.Shard(g.shard).Read(ctx, probe.Append(txnfmt.Begin(32))); err != nil {
			return err
		}
		c.silent.Delete(g.shard)
	}
	return nil
}

// background is the work that no caller waits for.
type background struct {
	ctx  context.Context
	stop context.CancelFunc

	mu      sync.Mutex
	closed  bool
	running int
	tasks   sync.WaitGroup
}

// maxBackground bounds that work. What is left out is found again by the shards that hold its locks.
const maxBackground = 8192

// start reports false if the work will not run.
func (b *background) start(timeout time.Duration, work func(context.Context)) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed || b.running == maxBackground {
		return false
	}
	b.running++
	b.tasks.Go(func() {
		ctx, cancel := context.WithTimeout(b.ctx, timeout)
		defer cancel()
		work(ctx)
		b.mu.Lock()
		defer b.mu.Unlock()
		b.running--
	})
	return true
}

func (b *background) close(grace time.Duration) {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	defer b.stop()
	defer time.AfterFunc(grace, b.stop).Stop()
	b.tasks.Wait()
}
