package feeds

import (
	"slices"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/feedfmt"
)

// A part is one watcher's interest in one shard. It is either idle, and then no event up to its
// tail's position is for it, or else due to be read.
type part struct {
	watcher *watcher
	tail    *tail
	group   *group
	// slot is its place among its group's idle parts, or -1 while it is due.
	slot int
	// next is where to read on. While the part is idle, its tail may be further.
	next feedfmt.Position
	// reported is where the watcher's cursor is.
	reported feedfmt.Position
	// goal is where the history ended when the watch began. It is zero once that is reached.
	goal uint64
	// verified reports that next is known to be a position of the history that the tail follows.
	verified bool
}

// A group is the parts of a tail whose keys all have one prefix.
type group struct {
	prefix  string
	members int
	idle    []*part
}

// idleParts finds the idle parts that an event is for. An event costs one lookup for each
// length that a prefix has, however many parts there are.
type idleParts struct {
	groups  map[string]*group
	lengths []prefixLength
	count   int
}

type prefixLength struct{ bytes, groups int }

// commonPrefix returns a prefix of every key in a range.
func commonPrefix(r feed.Range) string {
	if r == feed.Prefix(r.Start) {
		return r.Start
	}
	n := 0
	for n < len(r.Start) && n < len(r.End) && r.Start[n] == r.End[n] {
		n++
	}
	return r.Start[:n]
}

func (x *idleParts) join(p *part, prefix string) {
	if p.group = x.groups[prefix]; p.group == nil {
		if x.groups == nil {
			x.groups = map[string]*group{}
		}
		p.group = &group{prefix: prefix}
		x.groups[prefix] = p.group
		x.countLength(len(prefix), 1)
	}
	p.group.members++
}

func (x *idleParts) leave(p *part) {
	if p.slot >= 0 {
		x.remove(p)
	}
	if p.group.members--; p.group.members == 0 {
		delete(x.groups, p.group.prefix)
		x.countLength(len(p.group.prefix), -1)
	}
}

func (x *idleParts) countLength(bytes, change int) {
	i := slices.IndexFunc(x.lengths, func(l prefixLength) bool { return l.bytes == bytes })
	if i < 0 {
		x.lengths = append(x.lengths, prefixLength{bytes, change})
	} else if x.lengths[i].groups += change; x.lengths[i].groups == 0 {
		x.lengths = slices.Delete(x.lengths, i, i+1)
	}
}

func (x *idleParts) add(p *part) {
	p.slot, p.group.idle = len(p.group.idle), append(p.group.idle, p)
	x.count++
}

func (x *idleParts) remove(p *part) {
	idle := p.group.idle
	last := idle[len(idle)-1]
	idle[p.slot], last.slot = last, p.slot
	idle[len(idle)-1], p.group.idle, p.slot = nil, idle[:len(idle)-1], -1
	x.count--
}

// wake makes the parts due that a record is for. It starts at the position before.
func (x *idleParts) wake(r *feedfmt.Record, before feedfmt.Position) {
	if x.count == 0 {
		return
	} else if r.Kind != feedfmt.Keyed {
		x.wakeAll(before)
		return
	}
	for _, l := range x.lengths {
		if l.bytes > len(r.Key) {
			continue
		}
		if g := x.groups[string(r.Key[:l.bytes])]; g != nil {
			for _, p := range slices.Backward(g.idle) {
				if keys := p.watcher.keys; feedfmt.InRange(r.Key, keys.Start, keys.End) {
					x.makeDue(p, before)
				}
			}
		}
	}
}

func (x *idleParts) wakeAll(at feedfmt.Position) {
	for _, g := range x.groups {
		for _, p := range slices.Backward(g.idle) {
			x.makeDue(p, at)
		}
	}
}

// makeDue leaves a part where it is if that is ahead of its tail, as it can be after a read.
func (x *idleParts) makeDue(p *part, at feedfmt.Position) {
	if x.remove(p); at.Offset > p.next.Offset {
		p.next = at
	}
	p.watcher.enqueue(p)
}
