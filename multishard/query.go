package multishard

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

const (
	// listBytes is where a listing is cut.
	listBytes = 4 << 20
	// A listing shows so many of a record's locks, and so much of the name of each.
	listedLocks, listedNameBytes = 8, 256
)

// Query answers a query for which [IsRequest] holds.
func (p *Participant) Query(m Machine, query []byte) []byte {
	if p == nil {
		p = new(Participant)
	}
	in := txnfmt.NewReader(query)
	q, reply := in.Request(), status(txnfmt.Invalid)
	switch r := p.records[q.ID]; {
	case in.Err() != nil:
	case q.Op == txnfmt.List || q.Op == txnfmt.Votes:
		return p.list(m, &q).Encode()
	case q.Op != txnfmt.Probe:
	case r == nil || r.state != txnfmt.Waiting:
		reply = status(txnfmt.None)
	default:
		reply = status(p.turnOf(r, false))
	}
	return reply.Append(txnfmt.Begin(8))
}

func (p *Participant) list(m Machine, q *txnfmt.Request) *txnfmt.Listing {
	keys := m.Keys()
	l := &txnfmt.Listing{Start: keys.Start, End: keys.End}
	var chosen []*record
	for _, r := range p.records {
		l.Newest = max(l.Newest, r.number)
		if q.Op == txnfmt.Votes && r.hasVoted() || q.After < r.number && r.number <= q.UpTo {
			chosen = append(chosen, r)
		}
	}
	slices.SortFunc(chosen, func(a, b *record) int { return cmp.Or(cmp.Compare(a.number, b.number), a.Compare(b.ID)) })
	size := 0
	for i, r := range chosen {
		// Records that share a number stay together, so that the next listing can go on after it.
		if l.More = size > listBytes && r.number != chosen[i-1].number; l.More {
			break
		}
		s := txnfmt.Summary{Attempt: r.Attempt, State: r.state, Parts: len(r.parts), Total: r.total}
		if q.Op == txnfmt.List {
			s.Number, s.First, s.Last, s.Home, s.Locks = r.number, r.parts[0].key, r.parts[len(r.parts)-1].key, r.home, r.firstLocks()
			size += 64 + len(s.First) + len(s.Last) + len(s.Home) + len(s.Locks)*listedNameBytes
		}
		l.Records = append(l.Records, s)
	}
	return l
}

func (r *record) firstLocks() (names []string) {
	for _, p := range r.parts {
		for _, l := range p.locks {
			if names = append(names, l.Key[:min(len(l.Key), listedNameBytes)]); len(names) == listedLocks {
				return slices.Compact(names)
			}
		}
	}
	return slices.Compact(names)
}
