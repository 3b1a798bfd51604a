package multishard

import (
	"fmt"
	"iter"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

// A transaction changes a shard's pairs up to five times, and they last for milliseconds. So a busy
// shard stores all the changes of a commit as one pair, a page of its journal, which is a list of
// names and values. Now and then it folds the journal: it deletes the pages, and gives what is still
// there a pair of its own.
//
// Pages sort before all other pairs, newest first, so the first value that is loaded for a name holds.
const (
	pageLetter = 'a'
	// A journal is begun by a commit that changes minPageNames, and folded at maxPages or maxJournalBytes.
	minPageNames, maxPages, maxJournalBytes = 4, 256, 512 << 10
)

func pageName(page int) name { return name{letter: pageLetter, b: ^uint64(page)} }

// unsaved is how a participant differs from its stored pairs.
type unsaved struct {
	// wanted is unset for a state machine in memory, which would never take them.
	wanted bool
	// changed has the names that have changed since the last commit, and journaled those that are in
	// a page. Both may have a name more than once.
	changed, journaled []name
	pages, bytes       int
	// own has the names that have a pair of their own.
	own map[name]bool
	// shadowed has, while pairs are loaded, the names that a page has given.
	shadowed map[name]bool
}

func (u *unsaved) note(n name) {
	if u.wanted {
		u.changed = append(u.changed, n)
	}
}

func (u *unsaved) noteOwnPair(n name) {
	if !u.wanted {
		return
	}
	if u.own == nil {
		u.own = map[name]bool{}
	}
	u.own[n] = true
}

// Unsaved yields the pairs to store with the next commit, if the participant is from [NewDurable].
// Take them all. An empty value deletes its pair. A name has 17 bytes, and both are valid until the next pair.
func (p *Participant) Unsaved() iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		if p == nil || len(p.unsaved.changed) == 0 {
			return
		}
		u := &p.unsaved
		u.changed, u.shadowed = sorted(u.changed), nil
		u.journaled = append(u.journaled, u.changed...)
		if page := p.nextPage(); page == nil {
			p.fold(yield)
		} else {
			yield(pageName(u.pages).appendTo(nil), page)
			u.pages, u.bytes = u.pages+1, u.bytes+len(page)
		}
		if u.changed = u.changed[:0]; p.Idle() { // an idle shard keeps no buckets
			u.changed, u.journaled, p.records, p.byCaller, p.locks = nil, nil, nil, nil, lockTable{}
		}
	}
}

// nextPage returns nil if the journal should be folded.
func (p *Participant) nextPage() []byte {
	u := &p.unsaved
	if p.Idle() || u.pages == maxPages || u.pages == 0 && len(u.changed) < minPageNames {
		return nil
	}
	page, value := make([]byte, 0, min(128*len(u.changed), maxJournalBytes)), make([]byte, 0, 256)
	for _, n := range u.changed {
		if value = p.appendValue(value[:0], n); u.bytes+len(page)+len(value) > maxJournalBytes {
			return nil
		}
		page = txnfmt.AppendBytes(n.appendTo(page), value)
	}
	return page
}

func (p *Participant) fold(yield func(name, value []byte) bool) {
	u := &p.unsaved
	key, value := make([]byte, 0, nameBytes), make([]byte, 0, 256)
	for ; u.pages > 0; u.pages-- {
		if !yield(pageName(u.pages-1).appendTo(key), nil) {
			return
		}
	}
	for _, n := range sorted(u.journaled) {
		switch value = p.appendValue(value[:0], n); {
		case len(value) > 0:
			u.noteOwnPair(n)
		case u.own[n]:
			delete(u.own, n)
		default:
			continue
		}
		if !yield(n.appendTo(key), value) {
			return
		}
	}
	u.journaled, u.bytes = u.journaled[:0], 0
}

func (p *Participant) loadPage(n name, page []byte) error {
	u := &p.unsaved
	if n.a != 0 || ^n.b >= maxPages || len(u.own) > 0 {
		return fmt.Errorf("a page of the journal of transactions is out of place: %w", cursor.ErrMalformed)
	}
	if u.shadowed == nil {
		u.shadowed = map[name]bool{}
	}
	u.pages, u.bytes = max(u.pages, int(^n.b)+1), u.bytes+len(page)
	for in := cursor.New(page); in.More(); {
		n, err := parseName(in.Take(nameBytes))
		value := in.Bytes()
		if err != nil || in.Err() != nil {
			return fmt.Errorf("a page of the journal of transactions: %w", cursor.ErrMalformed)
		}
		if u.shadowed[n] {
			continue
		}
		if u.shadowed[n], u.journaled = true, append(u.journaled, n); len(value) > 0 {
			if err := p.load(n, value); err != nil {
				return err
			}
		}
	}
	return nil
}
