package coordinator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A shard's results must leave room in its reply, and those of all the shards must fit in memory.
const minResultBytes, maxResultBytes, allResultBytes = 16 << 10, shard.MaxCommandBytes - 64<<10, 256 << 20

// maxTurnAge is how many times the patience a caller can keep its age by reserving again. Without a
// bound, one that never wrote would keep all other writers out for as long as it went on.
const maxTurnAge = 10

// errAgain ends an attempt that had no effect, and calls for another.
var errAgain = errors.New("the transaction needs another attempt")

// A run is one transaction through all its attempts.
type run struct {
	*Coordinator
	txn *multishard.Transaction
	txnfmt.Attempt
	wait   lockWait
	called calls
	// tries counts the attempts that have failed.
	tries int

	// These are of the present attempt.
	routes  *router.Map
	groups  []group
	total   int
	home    string
	outcome multishard.Outcome
}

// Transact runs a transaction. If it fails, it had no effect unless the error is a [shard.ErrOutcomeUnknown].
func (c *Coordinator) Transact(ctx context.Context, txn *multishard.Transaction) (multishard.Outcome, error) {
	parts, err := partsOf(txn)
	if err != nil {
		return multishard.Outcome{}, err
	}
	r := c.newRun(txn, c.newID(txn.Turn))
	defer r.end()
	err = r.repeat(ctx, parts, r.attempt)
	if txn.Turn != 0 && !r.outcome.Refused {
		c.giveUpTurn(txn.Turn, r.groups)
	}
	if r.tries > 0 || txn.Turn != 0 { // others probably wait
		r.outbox.flush(false)
	}
	return r.outcome, err
}

// Reserve takes a place in the queues for the locks of some parts, and waits until it is the first in all.
func (c *Coordinator) Reserve(ctx context.Context, wanted []multishard.Part, turn uint64) (uint64, error) {
	txn := &multishard.Transaction{Parts: wanted}
	parts, err := partsOf(txn)
	if err != nil {
		return 0, err
	}
	if turn != 0 && turn < c.now()-uint64(maxTurnAge*c.Patience.Microseconds()) {
		c.giveUpTurn(turn, groupsOf(c.Directory.Map(), parts))
		turn = 0
	}
	r := c.newRun(txn, c.newID(turn).Reservation())
	defer r.end()
	return r.Born, r.repeat(ctx, parts, func(ctx context.Context) error {
		answers := r.propose(ctx, txnfmt.Reserve)
		if !allHavePlaces(answers) {
			return r.fail(ctx, txnfmt.Reserve, answers)
		}
		return r.awaitTurn(ctx, groupsWith(answers, txnfmt.Queued))
	})
}

func (c *Coordinator) giveUpTurn(turn uint64, groups []group) {
	c.outbox.add(txnfmt.Abort, &ending{Attempt: txnfmt.Attempt{ID: txnfmt.ID{Born: turn}, Time: math.MaxUint64}}, groups...)
}

func (c *Coordinator) newRun(txn *multishard.Transaction, id txnfmt.ID) *run {
	r := &run{Coordinator: c, txn: txn, Attempt: txnfmt.Attempt{ID: id}}
	c.turns.add(id, &r.called)
	return r
}

func (r *run) end() {
	r.turns.remove(r.ID, &r.called)
	r.wait.end(r.Host)
}

// repeat makes attempts until one does not call for another.
func (r *run) repeat(ctx context.Context, parts []txnfmt.Part, attempt func(context.Context) error) error {
	for {
		err := r.begin(ctx, r.Directory.Map(), parts, r.txn.Parts[0].Key)
		if err == nil {
			err = attempt(ctx)
		}
		if !errors.Is(err, errAgain) {
			return err
		}
	}
}

func partsOf(txn *multishard.Transaction) ([]txnfmt.Part, error) {
	switch id := txn.ID; {
	case len(txn.Parts) == 0:
		return nil, errors.New("a transaction needs a part")
	case len(txn.Parts) > multishard.MaxParts:
		return nil, fmt.Errorf("a transaction of %d parts is %w: the limit is %d", len(txn.Parts), shard.ErrTooLarge, multishard.MaxParts)
	case id != shard.RequestID{} && (id.Client == 0 || id.Seq == 0 || id.Floor > id.Seq):
		return nil, errors.New("a request ID needs a Client, a Seq, and a Floor that is not above the Seq")
	}
	parts := make([]txnfmt.Part, len(txn.Parts))
	for i, p := range txn.Parts {
		if parts[i] = (txnfmt.Part{Index: i, Key: p.Key, Command: p.Command}); len(p.Command) == 0 {
			return nil, fmt.Errorf("part %d of the transaction has no command", i)
		}
	}
	sortByKey(parts)
	for i := 1; i < len(parts); i++ {
		if parts[i].Key == parts[i-1].Key {
			return nil, fmt.Errorf("two parts of the transaction have the key %.80q", parts[i].Key)
		}
	}
	return parts, nil
}

// begin starts an attempt. All its requests go by one map, so no shard gets two.
func (r *run) begin(ctx context.Context, routes *router.Map, parts []txnfmt.Part, home string) error {
	r.routes, r.groups, r.total, r.home = routes, groupsOf(routes, parts), len(parts), home
	r.outcome = multishard.Outcome{Shard: routes.Find(home).Shard}
	err := r.awaitSilent(ctx, r.groups)
	r.Time = r.now()
	return err
}

func (r *run) attempt(ctx context.Context) error {
	op := txnfmt.Prepare
	if r.txn.Then != nil {
		held := r.propose(ctx, txnfmt.Hold)
		if !allAre(held, txnfmt.OK) {
			return r.fail(ctx, txnfmt.Hold, held)
		}
		if err := r.replaceCommands(resultsOf(held)); err != nil {
			r.decide(txnfmt.Abort, r.groups...)
			return err
		}
		op = txnfmt.Upgrade
	} else if len(r.groups) == 1 {
		op = txnfmt.Run
	}
	votes := r.propose(ctx, op)
	if !allAre(votes, txnfmt.OK) {
		return r.fail(ctx, op, votes)
	}
	// The transaction is committed, since every vote is a yes that its shard has logged.
	results := resultsOf(votes)
	if op != txnfmt.Run {
		e := &ending{Attempt: r.Attempt, groups: r.groups}
		if r.txn.ID.Client != 0 {
			e.results = txnfmt.Kept(results)
		}
		e.uncommitted.Store(int32(len(r.groups)))
		r.outbox.add(txnfmt.Commit, e, r.groups...)
	}
	r.setResults(results)
	return nil
}

func (r *run) replaceCommands(results []txnfmt.Result) error {
	commands := r.txn.Then(r.inOrder(results))
	if len(commands) != r.total || slices.ContainsFunc(commands, func(c []byte) bool { return len(c) == 0 }) {
		return errors.New("a transaction's Then must give each part a command")
	}
	r.groups = slices.Clone(r.groups)
	for i := range r.groups {
		parts := slices.Clone(r.groups[i].parts)
		for j := range parts {
			parts[j].Command = commands[parts[j].Index]
		}
		r.groups[i].parts = parts
	}
	return nil
}

func (r *run) propose(ctx context.Context, op txnfmt.Op) []answer {
	if r.wait.endSpan != nil {
		r.turns.take(&r.called) // those were for an earlier attempt
	}
	answers := r.ask(ctx, r.groups, func(g group) txnfmt.Request { return r.proposal(op, g) })
	for _, a := range answers {
		if a.shard == r.outcome.Shard {
			r.outcome.Index = a.index
		}
	}
	return answers
}

func (r *run) proposal(op txnfmt.Op, g group) txnfmt.Request {
	id := r.txn.ID
	p := &txnfmt.Proposal{
		Parts: g.parts, Total: r.total, Home: r.home, Keep: id.Client != 0,
		ResultBytes: min(max(allResultBytes/len(r.groups), minResultBytes), maxResultBytes),
	}
	if g.shard == r.outcome.Shard {
		if p.Caller = txnfmt.Caller(id); r.txn.SinceShard != g.shard {
			p.Caller.Since = 0
		}
		if op == txnfmt.Prepare || op == txnfmt.Upgrade {
			p.Keys = r.keys()
		}
	}
	q := g.request(op, r.Attempt)
	q.Proposal, q.Host = p, uint64(r.Host.ID())
	return q
}

func (r *run) keys() []string {
	keys := make([]string, len(r.txn.Parts))
	for i, p := range r.txn.Parts {
		keys[i] = p.Key
	}
	return keys
}

func allAre(answers []answer, s txnfmt.Status) bool {
	return !slices.ContainsFunc(answers, func(a answer) bool { return a.Status != s })
}

// allHavePlaces reports whether each shard has given the attempt its locks, or a place in their queues.
func allHavePlaces(answers []answer) bool {
	return !slices.ContainsFunc(answers, func(a answer) bool { return a.Status != txnfmt.OK && a.Status != txnfmt.Queued })
}

func groupsWith(answers []answer, s txnfmt.Status) (groups []group) {
	for _, a := range answers {
		if a.Status == s {
			groups = append(groups, a.group)
		}
	}
	return groups
}

func find(answers []answer, s txnfmt.Status) *answer {
	if i := slices.IndexFunc(answers, func(a answer) bool { return a.Status == s }); i >= 0 {
		return &answers[i]
	}
	return nil
}

func resultsOf(answers []answer) (results []txnfmt.Result) {
	for _, a := range answers {
		results = append(results, a.Results...)
	}
	return results
}

func (r *run) inOrder(results []txnfmt.Result) [][]byte {
	ordered := make([][]byte, r.total)
	for _, result := range results {
		if result.Index < r.total {
			ordered[result.Index] = result.Data
		}
	}
	return ordered
}

func (r *run) setResults(results []txnfmt.Result) {
	r.outcome.Results, r.outcome.Refused = r.inOrder(results), len(results) > 0 && results[0].Refused
}

// decide tells some shards, at once, that the attempt has failed.
func (r *run) decide(op txnfmt.Op, groups ...group) {
	r.outbox.add(op, &ending{Attempt: r.Attempt, host: r.Host.ID()}, groups...)
	r.outbox.flush(false)
}

// mayBeYes reports whether a shard may have voted yes, or may yet.
func (a *answer) mayBeYes() bool {
	return a.Status == txnfmt.OK || errors.Is(a.err, shard.ErrOutcomeUnknown)
}

// fail ends an attempt that did not get a yes from every shard.
func (r *run) fail(ctx context.Context, op txnfmt.Op, answers []answer) error {
	r.tries++
	if op != txnfmt.Hold && op != txnfmt.Reserve && !slices.ContainsFunc(answers, func(a answer) bool { return !a.mayBeYes() }) {
		// Nobody has said no, so the transaction may be committed. Only its shards can tell.
		if attempt, keys := r.Attempt, r.keys(); op != txnfmt.Run {
			r.background.start(2*r.Patience, func(ctx context.Context) { _, _ = r.settler.decide(ctx, attempt, keys) })
		}
		return firstError(answers)
	}
	if allHavePlaces(answers) {
		// It keeps its places, so younger ones cannot pass it. Nothing waits with a lock in hand, so there is no deadlock.
		r.decide(txnfmt.Yield, groupsWith(answers, txnfmt.OK)...)
		r.wait.begin(ctx, r.Host, find(answers, txnfmt.Queued).shard)
		return cmp.Or(r.awaitTurn(ctx, slices.Clone(r.groups)), errAgain)
	}
	var holding []group
	for _, a := range answers {
		if a.Status != txnfmt.Refused && a.Status != txnfmt.Repeated {
			holding = append(holding, a.group)
		}
	}
	r.decide(txnfmt.Abort, holding...)
	return r.explain(ctx, op, answers)
}

// explain returns what follows from an attempt that is aborted.
func (r *run) explain(ctx context.Context, op txnfmt.Op, answers []answer) error {
	if a := find(answers, txnfmt.Repeated); a != nil {
		if r.setResults(a.Results); a.Results == nil {
			return fmt.Errorf("%w: the transaction has ended before, and its results were not kept", shard.ErrOutcomeUnknown)
		}
		return nil
	}
	if a := find(answers, txnfmt.Expired); a != nil {
		return &shard.ExpiredError{Index: a.Number}
	}
	for _, a := range answers {
		if a.err != nil && (!errors.Is(a.err, shard.ErrBusy) || ctx.Err() != nil) {
			return abortedError{a.err}
		}
	}
	switch {
	case find(answers, txnfmt.Refused) != nil:
		return r.refuse(ctx, op, answers)
	case find(answers, txnfmt.TooLarge) != nil:
		return fmt.Errorf("the transaction's results or changes in one shard are %w", shard.ErrTooLarge)
	case find(answers, txnfmt.Overlap) != nil:
		return errors.New("two parts of the transaction need the same lock")
	}
	for _, a := range answers {
		switch a.Status {
		case txnfmt.TooOld:
			r.catchUp(a.Number)
		case txnfmt.WrongRange:
			r.refresh(ctx, r.routes)
		case txnfmt.Queued, txnfmt.Blocked:
			r.wait.begin(ctx, r.Host, a.shard)
		default:
		}
	}
	return r.pause(ctx)
}

// refuse reports a refusal. If the caller may retry, the home must record it first, or else a
// retry through another host could still commit.
func (r *run) refuse(ctx context.Context, op txnfmt.Op, answers []answer) error {
	results := slices.DeleteFunc(resultsOf(answers), func(result txnfmt.Result) bool { return !result.Refused })
	provisional := op != txnfmt.Run && r.txn.Provisional != nil && r.txn.Provisional(r.inOrder(results))
	if r.txn.ID.Client != 0 && op != txnfmt.Run && !provisional {
		home := r.groups[slices.IndexFunc(r.groups, group.isHome)]
		recorded := r.ask(ctx, []group{home}, func(g group) txnfmt.Request {
			q := r.proposal(txnfmt.Refuse, g)
			q.Proposal.Parts, q.Results = nil, txnfmt.Kept(results)
			return q
		})
		if recorded[0].Status != txnfmt.OK {
			return r.explain(ctx, txnfmt.Refuse, recorded)
		}
	}
	r.setResults(results)
	return nil
}

// An abortedError is the failure of one request, after which its transaction certainly had no effect.
type abortedError struct{ cause error }

func (e abortedError) Error() string {
	return "the transaction was aborted: " + withoutUnknown(e.cause)
}

// withoutUnknown is the text of a request's error, for when the outcome of that request does not matter.
func withoutUnknown(err error) string {
	return strings.ReplaceAll(err.Error(), shard.ErrOutcomeUnknown.Error()+": ", "")
}

func (e abortedError) Is(target error) bool {
	return target != shard.ErrOutcomeUnknown && errors.Is(e.cause, target)
}
