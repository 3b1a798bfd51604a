package kv

import (
	"cmp"
	"context"
	"slices"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// A transaction is given its versions when it votes, and shows them only when it commits. Whoever
// takes a shard's last version as a mark must therefore know which of those below it are yet to come.

// A versionRun includes both its ends.
type versionRun struct{ first, last uint64 }

// A progress is how far a shard has come, and answers a typeProgress.
type progress struct {
	firstSlot int
	version   uint64
	// pending has the versions of the transactions that have voted here, and await their outcome.
	pending []versionRun
}

// had reports whether a version of a key was there already.
func (p *progress) had(version uint64) bool {
	return version <= p.version && !slices.ContainsFunc(p.pending, func(r versionRun) bool { return r.first <= version && version <= r.last })
}

func (p *progress) appendTo(b []byte) []byte {
	b = appendNumbers(b, uint64(p.firstSlot), p.version, uint64(len(p.pending)))
	for _, r := range p.pending {
		b = appendNumbers(b, p.version-r.first, r.last-r.first)
	}
	return b
}

func (d *decoder) progress() progress {
	p := progress{firstSlot: d.slot(), version: d.Uint()}
	for range d.upTo(len(d.Unread())) {
		first := p.version - d.Uint()
		p.pending = append(p.pending, versionRun{first, first + d.Uint()})
	}
	return p
}

// progress also answers with the end of the shard's history.
func (m *machine) progress(d *decoder, v view) ([]byte, error) {
	slots, wait := d.span(), d.flag()
	if err := d.finish(); err != nil || slots.generation != 0 && !m.covers(slots) {
		return []byte{statusWrongRange}, err
	}
	if wait && m.blocksRead(allKeys, v) {
		return m.lockedRead(), nil
	}
	p := progress{firstSlot: m.first, version: m.version}
	for effect := range m.participant.Effects(nil) {
		var run versionRun
		for e := newDecoder(effect[1:]); e.More(); {
			if c := e.change(); c.version != 0 && c.op != ops.Renew {
				run = versionRun{min(cmp.Or(run.first, c.version), c.version), max(run.last, c.version)}
			}
		}
		if run.last != 0 {
			p.pending = append(p.pending, run)
		}
	}
	var head feed.Position
	if m.history != nil {
		head = m.history.Head()
	}
	return p.appendTo(appendNumbers([]byte{statusOK}, head.Offset, uint64(head.Check))), nil
}

// progressOf asks a shard. A zero span is whatever it owns. With wait, the answer comes only once
// the shard has committed every transaction that was acknowledged before the call.
func (s *Store) progressOf(ctx context.Context, id shard.ID, slots span, wait bool) (progress, feed.Position, error) {
	d, err := s.query(ctx, id, false, func(v view) []byte {
		return append(slots.appendTo(v.appendTo([]byte{typeProgress})), bit(wait))
	})
	if err != nil {
		return progress{}, feed.Position{}, err
	}
	head, p := feed.Position{Offset: d.Uint(), Check: uint32(d.Uint())}, d.progress()
	return p, head, d.finish()
}
