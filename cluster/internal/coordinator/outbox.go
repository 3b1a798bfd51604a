package coordinator

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/shard"
)

const (
	// A decision waits up to decisionDelay for a request to its shard to ride with, so that a
	// caller's next transaction does not wait behind a sync of its own.
	decisionDelay = 2 * time.Millisecond
	// forgetDelay is the same for a Forget, which frees no lock.
	forgetDelay = 50 * time.Millisecond
	// riderBytes is the most that rides with a request, and commandBytes where a command is cut.
	riderBytes, commandBytes = 32 << 10, 1 << 20
)

// A decision tells one shard how an attempt has ended.
type decision struct {
	op txnfmt.Op
	*ending
	group group
}

// An ending is what an attempt's decisions share.
type ending struct {
	txnfmt.Attempt
	groups []group
	// host is this one, for a Yield.
	host shard.HostID
	// results are for the home, if the caller may retry.
	results []txnfmt.Result
	// uncommitted counts the groups that have yet to confirm a Commit.
	uncommitted atomic.Int32
}

func (d decision) requestFor(g group) txnfmt.Request {
	q := g.request(d.op, d.Attempt)
	q.Host = uint64(d.host)
	if d.op == txnfmt.Commit && d.results != nil && g.isHome() {
		q.Results = d.results
	}
	return q
}

func (d decision) size() int {
	q := d.requestFor(d.group)
	return 48 + len(q.First) + len(q.Last) + txnfmt.SizeOf(q.Results)
}

// cut returns the first decisions, up to a size, and the rest.
func cut(decisions []decision, bytes int) (first, rest []decision) {
	n := 0
	for ; n < len(decisions); n++ {
		if bytes -= decisions[n].size(); bytes < 0 {
			break
		}
	}
	return decisions[:n:n], decisions[n:]
}

func appendDecisions(b []byte, decisions []decision) []byte {
	for _, d := range decisions {
		q := d.requestFor(d.group)
		b = q.Append(b)
	}
	return b
}

// An outbox gathers decisions for a moment, so it holds no more than that moment's transactions.
// A decision that is lost costs only time, since its shard then asks for the votes.
type outbox struct {
	c *Coordinator

	mu     sync.Mutex
	queues map[shard.ID][]decision
	// urgent has the shards with a decision that frees a lock.
	urgent map[shard.ID]struct{}
	// soon and later report that a timer runs, for those shards and for all.
	soon, later bool
}

// add queues the same decision for some of an attempt's groups.
func (o *outbox) add(op txnfmt.Op, e *ending, groups ...group) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.queues == nil {
		o.queues, o.urgent = map[shard.ID][]decision{}, map[shard.ID]struct{}{}
	}
	for _, g := range groups {
		if o.queues[g.shard] = append(o.queues[g.shard], decision{op, e, g}); op != txnfmt.Forget {
			o.urgent[g.shard] = struct{}{}
		}
	}
	armed, delay := &o.soon, decisionDelay
	if op == txnfmt.Forget {
		armed, delay = &o.later, min(forgetDelay, o.c.Patience/4)
	}
	if !*armed && len(groups) > 0 {
		*armed = true
		time.AfterFunc(delay, func() {
			o.mu.Lock()
			*armed = false
			o.mu.Unlock()
			o.flush(op == txnfmt.Forget)
		})
	}
}

func (o *outbox) takeRiders(id shard.ID) []decision {
	o.mu.Lock()
	defer o.mu.Unlock()
	riders, rest := cut(o.queues[id], riderBytes)
	if len(rest) > 0 {
		o.queues[id] = rest
	} else {
		delete(o.queues, id)
		delete(o.urgent, id)
	}
	return riders
}

// flush sends the decisions for the urgent shards, or for all.
func (o *outbox) flush(all bool) {
	var queues [][]decision
	o.mu.Lock()
	for id, queue := range o.queues {
		if _, urgent := o.urgent[id]; urgent || all {
			queues = append(queues, queue)
			delete(o.queues, id)
		}
	}
	clear(o.urgent)
	o.mu.Unlock()
	if queues != nil {
		o.c.background.start(2*o.c.Patience, func(ctx context.Context) { o.send(ctx, queues) })
	}
}

func (o *outbox) send(ctx context.Context, queues [][]decision) {
	type call struct {
		*host.Pending
		decisions []decision
	}
	var calls []call
	command := txnfmt.Begin(1 << 10)
	for _, queue := range queues {
		for len(queue) > 0 {
			first, _ := cut(queue[1:], commandBytes)
			decisions := queue[:1+len(first)]
			pending := o.c.Host.Shard(queue[0].group.shard).Submit(ctx, appendDecisions(command, decisions))
			calls, queue = append(calls, call{pending, decisions}), queue[len(decisions):]
		}
	}
	for _, call := range calls {
		result, err := call.Wait()
		in := txnfmt.NewReader(result)
		o.delivered(call.decisions, &in, err, false)
	}
}

// delivered reads the replies to some decisions. Those that rode with a request that failed get a
// try of their own, since that may only have been given up.
func (o *outbox) delivered(decisions []decision, replies *txnfmt.Reader, err error, rode bool) {
	for _, d := range decisions {
		reply := replies.Reply()
		o.c.turns.announce(d.group.shard, reply.Next)
		switch status := reply.Status; {
		case err != nil && rode:
			o.add(d.op, d.ending, d.group)
		case status == txnfmt.WrongRange:
			o.c.background.start(2*o.c.Patience, func(ctx context.Context) {
				if firstError(o.c.deliver(ctx, d.group.parts, d.requestFor)) == nil {
					o.confirm(d)
				}
			})
		case status == txnfmt.OK || status == txnfmt.None:
			o.confirm(d)
		}
	}
}

// confirm lets the shards forget a transaction once all have committed it, and no sooner.
func (o *outbox) confirm(d decision) {
	if d.op == txnfmt.Commit && d.uncommitted.Add(-1) == 0 {
		o.add(txnfmt.Forget, &ending{Attempt: d.Attempt}, d.groups...)
	}
}

func firstError(answers []answer) error {
	if i := slices.IndexFunc(answers, func(a answer) bool { return a.err != nil }); i >= 0 {
		return answers[i].err
	}
	return nil
}
