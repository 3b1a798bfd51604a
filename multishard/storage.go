package multishard

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"iter"
	"slices"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

// A participant is stored as pairs of a name and a value. A name is a letter and two numbers:
//
//	'c' client:8 seq:8    floor, index, results
//	'h' 0:8 0:8           floor, watermark, stalled floor, stalled sequences
//	'r' born:8 nonce:8    a record
type name struct {
	letter byte
	a, b   uint64
}

const nameBytes = 17

var headName = name{letter: 'h'}

func recordName(id txnfmt.ID) name { return name{'r', id.Born, id.Nonce} }
func receiptName(q request) name   { return name{'c', q.client, q.seq} }

func (n name) appendTo(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(append(b, n.letter), n.a), n.b)
}

// unsaved is the names of the pairs that have changed.
type unsaved struct {
	// wanted is unset for a state machine in memory, which would never take them.
	wanted bool
	names  map[name]struct{}
}

func (u *unsaved) note(n name) {
	if !u.wanted {
		return
	}
	if u.names == nil {
		u.names = map[name]struct{}{}
	}
	u.names[n] = struct{}{}
}

// NewDurable returns a participant for a state machine on disk, which stores what
// [Participant.Unsaved] gives with each commit.
func NewDurable() *Participant { return &Participant{unsaved: unsaved{wanted: true}} }

// appendValue appends nothing if there is no such pair.
func (p *Participant) appendValue(b []byte, n name) []byte {
	switch n.letter {
	case 'r':
		if r := p.records[txnfmt.ID{Born: n.a, Nonce: n.b}]; r != nil {
			return r.appendTo(b)
		}
	case 'c':
		if r := p.receiptOf(request{n.a, n.b}); r != nil {
			return txnfmt.AppendResults(txnfmt.AppendNumbers(b, r.floor, r.index), r.results)
		}
	default:
		if p.floor|p.watermark != 0 || len(p.stalled) > 0 {
			return txnfmt.AppendNumbers(txnfmt.AppendNumbers(b, p.floor, p.watermark, p.stalledFloor), p.stalled...)
		}
	}
	return b
}

// Unsaved yields the pairs that have changed since it was last called, if the participant is from
// [NewDurable]. An empty value deletes its pair. A name has 17 bytes, and both
// are valid until the next pair. Replicas that have applied the same log have the same pairs.
func (p *Participant) Unsaved() iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		if p == nil || len(p.unsaved.names) == 0 {
			return
		}
		key, value := make([]byte, 0, nameBytes), make([]byte, 0, 256)
		for n := range p.unsaved.names {
			if value = p.appendValue(value[:0], n); !yield(n.appendTo(key), value) {
				return
			}
		}
		if clear(p.unsaved.names); p.Idle() { // an idle shard keeps no buckets
			p.unsaved.names, p.records, p.byCaller, p.locks = nil, nil, nil, lockTable{}
		}
	}
}

// Load adds a pair that [Participant.Unsaved] gave. Load them all into a new participant, in any order.
func (p *Participant) Load(key, value []byte) error {
	if len(key) != nameBytes {
		return fmt.Errorf("the name of a transaction's record: %w", cursor.ErrMalformed)
	}
	n := name{key[0], binary.BigEndian.Uint64(key[1:]), binary.BigEndian.Uint64(key[9:])}
	in := txnfmt.Reader{Cursor: cursor.New(bytes.Clone(value))}
	switch n.letter {
	case 'r':
		r := readRecord(&in)
		if in.Err() != nil || recordName(r.ID) != n || len(r.parts) == 0 || r.results != nil && len(r.results) != len(r.parts) {
			in.Fail(cursor.ErrMalformed)
			break
		}
		p.put(r)
		delete(p.unsaved.names, n)
	case 'c':
		p.add(n.a, receipt{n.b, in.Uint(), in.Uint(), in.Results()})
	case 'h':
		p.floor, p.watermark, p.stalledFloor, p.stalled = in.Uint(), in.Uint(), in.Uint(), nil
		for in.More() {
			p.stalled = append(p.stalled, in.Uint())
		}
	default:
		in.Fail(cursor.ErrMalformed)
	}
	if in.Err() != nil || in.More() {
		return fmt.Errorf("a transaction's record: %w", cursor.ErrMalformed)
	}
	p.report()
	return nil
}

// MarshalBinary encodes the whole participant, for the snapshot of a state machine in memory.
func (p *Participant) MarshalBinary() ([]byte, error) {
	names := []name{headName}
	for id := range p.records {
		names = append(names, recordName(id))
	}
	for id, c := range p.clients {
		for _, r := range c.receipts {
			names = append(names, receiptName(request{id, r.seq}))
		}
	}
	slices.SortFunc(names, func(a, b name) int { return bytes.Compare(a.appendTo(nil), b.appendTo(nil)) })
	var data []byte
	for _, n := range names {
		if value := p.appendValue(nil, n); len(value) > 0 {
			data = txnfmt.AppendBytes(n.appendTo(data), value)
		}
	}
	return data, nil
}

// UnmarshalBinary replaces all but the tracker by what MarshalBinary gave.
func (p *Participant) UnmarshalBinary(data []byte) error {
	*p = Participant{tracking: p.tracking}
	defer p.report()
	for in := cursor.New(data); in.More(); {
		if err := p.Load(in.Take(nameBytes), in.Bytes()); err != nil {
			return err
		}
	}
	return nil
}
