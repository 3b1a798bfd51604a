package multishard

import (
	"bytes"
	"iter"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/shard"
)

// maxBytes bounds a shard's records. A transaction that finds no room waits. It is part of the replicated rules.
const maxBytes = 64 << 20

// A Participant is one replica's locks and votes. It is part of the replicated state: store it with
// the data, put it in snapshots, and split it with the shard. The zero value serves a state
// machine in memory, and the methods that only read may be called on a nil one. Like its state machine it is not safe for
// concurrent use.
type Participant struct {
	// floor is the highest time of any attempt that was asked about and had not voted. No attempt
	// up to that time may vote yes, so a "no" stands for good and needs no record of its own.
	floor   uint64
	records map[txnfmt.ID]*record
	receipts
	sequences

	// These follow from the records.
	locks                 lockTable
	byCaller              map[request]*record
	bytes                 int
	waiting, waitingBytes int

	unsaved unsaved
	tracking
}

// IsRequest reports whether a command or a query is for a [Participant].
func IsRequest(data []byte) bool { return txnfmt.Is(data) }

// Idle reports whether the shard has no transaction, so that nothing is blocked.
func (p *Participant) Idle() bool { return p == nil || len(p.records) == 0 }

// put adds a record, in place of any other of its transaction.
func (p *Participant) put(r *record) {
	p.index(r)
	p.unsaved.note(recordName(r.ID))
}

// index is put for a record that is stored already.
func (p *Participant) index(r *record) {
	if p.records == nil {
		p.records, p.byCaller = map[txnfmt.ID]*record{}, map[request]*record{}
	} else if old := p.records[r.ID]; old != nil {
		p.unindex(old)
	}
	p.records[r.ID], p.bytes = r, p.bytes+r.size()
	p.locks.add(r)
	if r.state == txnfmt.Waiting {
		p.waiting, p.waitingBytes = p.waiting+1, p.waitingBytes+r.size()
	} else if r.hasLocks() && r.caller.Client != 0 {
		p.byCaller[requestOf(r.caller)] = r
	}
}

func (p *Participant) remove(id txnfmt.ID) {
	if r := p.records[id]; r != nil {
		delete(p.records, id)
		p.unindex(r)
		p.unsaved.note(recordName(id))
	}
}

func (p *Participant) unindex(r *record) {
	p.bytes -= r.size()
	p.locks.remove(r)
	if r.state == txnfmt.Waiting {
		p.waiting, p.waitingBytes = p.waiting-1, p.waitingBytes-r.size()
	} else if r.hasLocks() && r.caller.Client != 0 {
		delete(p.byCaller, requestOf(r.caller))
	}
}

// Apply runs a command for which [IsRequest] holds, and returns its result. An error is the machine's.
// The stamp must have the command's Index and Number, or the locks of a dead caller are never found.
func (p *Participant) Apply(m Machine, command []byte, at shard.Stamp) ([]byte, error) {
	defer p.report()
	in, result := txnfmt.NewReader(command), txnfmt.Begin(64+len(command)/8)
	for in.More() {
		q := in.Request()
		if in.Err() != nil {
			break
		}
		old := p.records[q.ID]
		reply, err := p.apply(m, &q, old, at)
		if err != nil {
			return nil, err
		}
		if old != nil && p.waiting > 0 && p.records[q.ID] != old {
			reply.Next = p.nextAfter(old)
		}
		result = reply.Append(result)
	}
	return result, nil
}

func status(s txnfmt.Status) txnfmt.Reply { return txnfmt.Reply{Status: s} }

func owns(m Machine, q *txnfmt.Request) bool {
	keys := m.Keys()
	if q.Proposal != nil {
		for _, part := range q.Proposal.Parts {
			if !keys.Contains(part.Key) || part.Range && keys.End != "" && (part.End == "" || part.End > keys.End) {
				return false
			}
		}
	}
	return keys.Contains(q.First) && keys.Contains(q.Last)
}

// apply is given the transaction's record, or nil.
func (p *Participant) apply(m Machine, q *txnfmt.Request, r *record, at shard.Stamp) (txnfmt.Reply, error) {
	if !owns(m, q) {
		return status(txnfmt.WrongRange), nil
	}
	if q.Proposal != nil {
		return p.propose(m, q, r, at)
	}
	var state txnfmt.State // of this attempt
	if r != nil && r.Time == q.Time {
		state = r.state
	}
	switch {
	case q.Op == txnfmt.Inquire:
		return p.inquire(q, r), nil
	case q.Op == txnfmt.Commit && state == txnfmt.Prepared:
		return status(txnfmt.OK), p.commit(m, r, q.Results, at)
	case q.Op == txnfmt.Abort && r != nil && r.Time <= q.Time && r.state != txnfmt.Done,
		q.Op == txnfmt.Forget && state == txnfmt.Done,
		q.Op == txnfmt.Release && state == txnfmt.Held,
		q.Op == txnfmt.Drop && state != 0 && !r.hasVoted() && r.number <= q.UpTo:
		p.remove(q.ID)
	case q.Op == txnfmt.Yield && state != 0 && r.hasLocks():
		p.enqueue(r, q.Host, at.Number)
	case q.Op == txnfmt.Renew && state == txnfmt.Held:
		r.number = at.Number
		p.unsaved.note(recordName(r.ID))
	default:
		return status(txnfmt.None), nil
	}
	return status(txnfmt.OK), nil
}

func (p *Participant) inquire(q *txnfmt.Request, r *record) txnfmt.Reply {
	if r == nil || r.Time != q.Time || !r.hasVoted() {
		p.floor = max(p.floor, q.Time)
		p.unsaved.note(headName)
		return status(txnfmt.None)
	}
	reply := txnfmt.Reply{Status: txnfmt.OK, Parts: len(r.parts), Keys: r.keys, Results: r.results}
	if r.state == txnfmt.Done {
		reply.Status = txnfmt.Committed
	} else if !r.doubted {
		r.doubted = true
		p.unsaved.note(recordName(r.ID))
	}
	return reply
}

// commit leaves a record, since a shard that is still in doubt would take the lack of one for a "no".
func (p *Participant) commit(m Machine, r *record, results []txnfmt.Result, at shard.Stamp) error {
	done := *r
	done.state, done.number, done.caller, done.parts = txnfmt.Done, at.Number, txnfmt.Caller{}, make([]storedPart, len(r.parts))
	for i, part := range r.parts {
		done.parts[i] = storedPart{index: part.index, key: part.key}
	}
	p.put(&done)
	p.remember(r.caller, results, at.Index)
	return applyEffects(m, r, at)
}

func applyEffects(m Machine, r *record, at shard.Stamp) error {
	if effects := r.effects(); effects != nil {
		return m.Commit(effects, at)
	}
	return nil
}

// Effects yields the effects that await the outcome of their transactions, in no order. With a
// test, it yields only those of the transactions that pass it: see cluster.Capture.Committed.
func (p *Participant) Effects(test func(Vote) bool) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		if p.Idle() {
			return
		}
		for _, r := range p.records {
			if r.state != txnfmt.Prepared || test != nil && !test(Vote{r.Born, r.Nonce, r.Time}) {
				continue
			}
			for _, effect := range r.effects() {
				if !yield(effect) {
					return
				}
			}
		}
	}
}

// A Vote names the attempt at a transaction that a shard has voted for.
type Vote [3]uint64

func cloneResults(results []txnfmt.Result) []txnfmt.Result {
	var kept []txnfmt.Result
	for _, r := range txnfmt.Kept(results) {
		kept = append(kept, txnfmt.Result{Index: r.Index, Refused: r.Refused, Data: bytes.Clone(r.Data)})
	}
	return kept
}

// Split gives up the keys from one on, and returns the child's participant. Votes go with their
// keys. Whatever has not voted is dropped, and its caller begins again.
func (p *Participant) Split(start string) *Participant {
	defer p.report()
	child := &Participant{floor: p.floor, sequences: p.clone(), unsaved: unsaved{wanted: p.unsaved.wanted}}
	child.unsaved.note(headName)
	p.copyReceipts(child)
	records := make([]*record, 0, len(p.records))
	for _, r := range p.records {
		records = append(records, r)
	}
	for _, r := range records {
		if p.remove(r.ID); !r.hasVoted() {
			continue
		}
		if kept := r.within(func(key string) bool { return key < start }); kept != nil {
			p.put(kept)
		}
		if given := r.within(func(key string) bool { return key >= start }); given != nil {
			child.put(given)
		}
	}
	return child
}
