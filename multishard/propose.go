package multishard

import (
	"slices"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/shard"
)

// propose runs a request that has commands. The old record is the transaction's, or nil.
//
// The host runs each request at most once, and a coordinator asks a shard for its vote once in an
// attempt. So a "no" that is given here needs no record.
func (p *Participant) propose(m Machine, q *txnfmt.Request, old *record, at shard.Stamp) (txnfmt.Reply, error) {
	if reply, ok := p.admit(q, old); !ok {
		return reply, nil
	}
	caller := q.Proposal.Caller
	if reply, ended := p.recall(caller, at.Index); ended {
		p.remove(q.ID)
		return reply, nil
	}
	if q.Op == txnfmt.Refuse {
		p.remove(q.ID)
		if p.byCaller[requestOf(caller)] != nil {
			return status(txnfmt.Blocked), nil
		}
		p.remember(caller, q.Results, at.Index)
		return status(txnfmt.OK), nil
	}
	r, results, err := prepare(m, q, at)
	if err != nil {
		return txnfmt.Reply{}, err
	}
	if q.Op == txnfmt.Upgrade {
		for i := range r.parts {
			r.parts[i].locks = slices.Concat(old.parts[i].locks, r.parts[i].locks)
		}
	}
	// The record of an earlier attempt can go, since the coordinator begins another only after a "no".
	p.remove(q.ID)
	// This comes before any refusal, which may rest on data that is about to change.
	turn := p.turnOf(r, q.Op == txnfmt.Upgrade)
	switch {
	case turn == txnfmt.OK && q.Op != txnfmt.Reserve:
		return p.vote(m, q, r, results, at)
	case turn != txnfmt.Blocked && p.enqueue(r, q.Host, at.Number):
		return status(turn), nil
	case r.size() > MaxRecordBytes && q.Op == txnfmt.Reserve:
		return status(txnfmt.TooLarge), nil
	}
	return status(txnfmt.Blocked), nil
}

// admit refuses a request that has come too late.
func (p *Participant) admit(q *txnfmt.Request, old *record) (_ txnfmt.Reply, ok bool) {
	tooOld := txnfmt.Reply{Status: txnfmt.TooOld, Number: p.floor}
	switch {
	case q.Op == 0 || q.Op != txnfmt.Refuse && len(q.Proposal.Parts) == 0:
		return status(txnfmt.Invalid), false
	case old != nil && (old.state == txnfmt.Done || old.state == txnfmt.Prepared && old.Time == q.Time && q.Op != txnfmt.Refuse):
		return status(txnfmt.Invalid), false
	case old != nil && old.Time > q.Time:
		tooOld.Number = max(p.floor, old.Time)
		return tooOld, false
	case q.Op == txnfmt.Upgrade && (old == nil || old.state != txnfmt.Held || old.Time != q.Time || len(old.parts) != len(q.Proposal.Parts)):
		return tooOld, false
	case (q.Op == txnfmt.Prepare || q.Op == txnfmt.Upgrade) && q.Time <= p.floor:
		return tooOld, false
	}
	return txnfmt.Reply{}, true
}

// prepare runs the commands, and returns the record that a yes would leave.
func prepare(m Machine, q *txnfmt.Request, at shard.Stamp) (*record, []txnfmt.Result, error) {
	proposal := q.Proposal
	r := &record{
		Attempt: q.Attempt, state: txnfmt.Prepared, number: at.Number, brief: q.Op == txnfmt.Run,
		parts: make([]storedPart, len(proposal.Parts)), total: proposal.Total, home: proposal.Home, keys: proposal.Keys, caller: proposal.Caller,
	}
	results := make([]txnfmt.Result, len(proposal.Parts))
	resultBytes, effectBytes := 0, 0
	for i, part := range proposal.Parts {
		var done Prepared
		switch {
		case len(part.Command) == 0:
			done.Locks = []Lock{readLock(m, part)}
		case resultBytes > proposal.ResultBytes || effectBytes > maxBytes:
			// The transaction is too large already, and more would only take memory.
		default:
			var err error
			if done, err = m.Prepare(Part{part.Key, part.Command}, proposal.Total == 1 && r.brief, at); err != nil {
				return nil, nil, err
			}
		}
		if q.Op == txnfmt.Hold || q.Op == txnfmt.Reserve {
			r.state, done.Effect = txnfmt.Held, nil
		}
		r.parts[i] = storedPart{part.Index, part.Key, done.Locks, done.Effect}
		results[i] = txnfmt.Result{Index: part.Index, Refused: done.Refused, Data: done.Result}
		resultBytes, effectBytes = resultBytes+len(done.Result), effectBytes+len(done.Effect)
	}
	return r, results, nil
}

func readLock(m Machine, part txnfmt.Part) Lock {
	l := Lock{Key: part.Key, End: part.End, Range: part.Range}
	if groups, ok := m.(interface{ Group(key string) string }); ok {
		l.Key = groups.Group(l.Key)
	}
	return l
}

// vote ends a request whose locks are free.
func (p *Participant) vote(m Machine, q *txnfmt.Request, r *record, results []txnfmt.Result, at shard.Stamp) (txnfmt.Reply, error) {
	reply := txnfmt.Reply{Status: txnfmt.OK, Results: results}
	if slices.ContainsFunc(results, func(r txnfmt.Result) bool { return r.Refused }) {
		reply = txnfmt.Reply{Status: txnfmt.Refused, Results: slices.DeleteFunc(results, func(r txnfmt.Result) bool { return !r.Refused })}
	} else if q.Proposal.Keep && r.state == txnfmt.Prepared && !r.brief {
		r.results = txnfmt.Kept(results)
	}
	size := r.size()
	switch {
	case txnfmt.SizeOf(reply.Results) > q.Proposal.ResultBytes:
		return status(txnfmt.TooLarge), nil
	case reply.Status == txnfmt.Refused:
	case size > MaxRecordBytes && !r.brief, size > maxBytes && len(r.parts) > 1:
		return status(txnfmt.TooLarge), nil
	case overlapping(r.parts):
		return status(txnfmt.Overlap), nil
	case r.brief:
		if err := applyEffects(m, r, at); err != nil {
			return reply, err
		}
	case p.bytes+size > maxBytes:
		return status(txnfmt.Blocked), nil
	default:
		p.put(r)
	}
	if r.brief {
		p.remember(r.caller, reply.Results, at.Index)
	}
	return reply, nil
}
