package multishard

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"iter"
	"slices"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

// A participant is stored as pairs of a name and a value. A name is a letter and two numbers:
//
//	'a' 0:8 ^page:8       a page of the journal: see journal.go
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

func (n name) compare(other name) int {
	return cmp.Or(cmp.Compare(n.letter, other.letter), cmp.Compare(n.a, other.a), cmp.Compare(n.b, other.b))
}

func sorted(names []name) []name {
	slices.SortFunc(names, name.compare)
	return slices.Compact(names)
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

// Load adds a pair that [Participant.Unsaved] or [Participant.Pairs] gave. Load them all into a new
// participant, in the order of their names.
func (p *Participant) Load(key, value []byte) error {
	n, err := parseName(key)
	if err != nil {
		return err
	}
	defer p.report()
	if n.letter == pageLetter {
		return p.loadPage(n, value)
	}
	p.unsaved.noteOwnPair(n)
	if p.unsaved.shadowed[n] {
		return nil
	}
	return p.load(n, value)
}

func parseName(key []byte) (name, error) {
	if len(key) != nameBytes {
		return name{}, fmt.Errorf("the name of a transaction's record: %w", cursor.ErrMalformed)
	}
	return name{key[0], binary.BigEndian.Uint64(key[1:]), binary.BigEndian.Uint64(key[9:])}, nil
}

func (p *Participant) load(n name, value []byte) error {
	in := txnfmt.Reader{Cursor: cursor.New(bytes.Clone(value))}
	switch n.letter {
	case 'r':
		r := readRecord(&in)
		if in.Err() != nil || recordName(r.ID) != n || len(r.parts) == 0 || r.results != nil && len(r.results) != len(r.parts) {
			in.Fail(cursor.ErrMalformed)
			break
		}
		p.index(r)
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
	return nil
}

// Pairs yields the whole participant, in the order of the names, for a snapshot. Replicas that have
// applied the same log give the same pairs here, though they may have stored different ones. Both
// slices are valid until the next pair.
func (p *Participant) Pairs() iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		names := []name{headName}
		for id := range p.records {
			names = append(names, recordName(id))
		}
		for id, c := range p.clients {
			for _, r := range c.receipts {
				names = append(names, receiptName(request{id, r.seq}))
			}
		}
		var key, value []byte
		for _, n := range sorted(names) {
			if key, value = n.appendTo(key[:0]), p.appendValue(value[:0], n); len(value) > 0 && !yield(key, value) {
				return
			}
		}
	}
}

// MarshalBinary encodes the whole participant, for the snapshot of a state machine in memory.
func (p *Participant) MarshalBinary() (data []byte, _ error) {
	for key, value := range p.Pairs() {
		data = txnfmt.AppendBytes(append(data, key...), value)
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
