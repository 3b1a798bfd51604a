package multishard

import (
	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

// A record is what one shard knows of one transaction.
type record struct {
	txnfmt.Attempt
	state txnfmt.State
	// number is that of the command that gave it its state.
	number uint64
	// brief is set if the transaction never holds a lock, because it has no other shard.
	brief bool
	// doubted is set once somebody has had to ask for the vote.
	doubted bool
	// host runs the transaction, if that waits.
	host uint64

	// parts are in the order of their keys.
	parts []storedPart
	// results are those of the parts, if the caller may retry and they are small.
	results []txnfmt.Result
	total   int
	home    string
	// Only the record that has the first part has the keys of all, and the caller.
	keys   []string
	caller txnfmt.Caller
}

type storedPart struct {
	index  int
	key    string
	locks  []Lock
	effect []byte
}

func (r *record) hasLocks() bool { return r.state == txnfmt.Held || r.state == txnfmt.Prepared }

func (r *record) hasVoted() bool { return r.state == txnfmt.Prepared || r.state == txnfmt.Done }

func (r *record) effects() (effects [][]byte) {
	for _, p := range r.parts {
		if len(p.effect) > 0 {
			effects = append(effects, p.effect)
		}
	}
	return effects
}

// size is no less than the record's encoding. It is part of the replicated rules.
func (r *record) size() int {
	size := 256 + len(r.home) + txnfmt.SizeOf(r.results)
	for _, key := range r.keys {
		size += 16 + len(key)
	}
	for _, p := range r.parts {
		size += 64 + len(p.key) + len(p.effect)
		for _, l := range p.locks {
			size += 64 + len(l.Key) + len(l.End)
		}
	}
	return size
}

// queued returns the record of a transaction that only waits for the locks of r.
func (r *record) queued(host, number uint64) *record {
	w := &record{Attempt: r.Attempt, state: txnfmt.Waiting, number: number, brief: r.brief, host: host, caller: r.caller}
	for _, p := range r.parts {
		w.parts = append(w.parts, storedPart{index: p.index, key: p.key, locks: p.locks})
	}
	return w
}

// within returns the record of those parts whose keys pass a test, or nil if there are none.
func (r *record) within(keep func(key string) bool) *record {
	part := *r
	part.parts, part.results = nil, nil
	for i, p := range r.parts {
		if !keep(p.key) {
			continue
		}
		if part.parts = append(part.parts, p); r.results != nil {
			part.results = append(part.results, r.results[i])
		}
	}
	if part.parts == nil {
		return nil
	}
	if !keep(r.home) {
		part.keys, part.caller = nil, txnfmt.Caller{}
	}
	return &part
}

func (r *record) appendTo(b []byte) []byte {
	b = txnfmt.AppendNumbers(r.Append(b), uint64(r.state), r.number, txnfmt.Flag(r.brief), txnfmt.Flag(r.doubted), r.host, uint64(r.total))
	b = r.caller.Append(txnfmt.AppendStrings(txnfmt.AppendBytes(txnfmt.AppendResults(b, r.results), r.home), r.keys))
	b = txnfmt.AppendNumbers(b, uint64(len(r.parts)))
	for _, p := range r.parts {
		b = txnfmt.AppendBytes(txnfmt.AppendBytes(txnfmt.AppendNumbers(b, uint64(p.index), uint64(len(p.locks))), p.key), p.effect)
		for _, l := range p.locks {
			b = txnfmt.AppendNumbers(txnfmt.AppendBytes(txnfmt.AppendBytes(b, l.Key), l.End), txnfmt.Flag(l.Range), txnfmt.Flag(l.Write), l.Note)
		}
	}
	return b
}

func readRecord(in *txnfmt.Reader) *record {
	r := &record{
		Attempt: in.Attempt(), state: txnfmt.State(in.Uint()), number: in.Uint(), brief: in.Flag(), doubted: in.Flag(), host: in.Uint(), total: in.Int(),
		results: in.Results(), home: in.Text(), keys: in.Strings(), caller: in.Caller(), parts: make([]storedPart, in.Count()),
	}
	for i := range r.parts {
		p := storedPart{index: in.Int(), locks: make([]Lock, in.Count()), key: in.Text(), effect: in.Bytes()}
		for j := range p.locks {
			p.locks[j] = Lock{Key: in.Text(), End: in.Text(), Range: in.Flag(), Write: in.Flag(), Note: in.Uint()}
		}
		r.parts[i] = p
	}
	return r
}
