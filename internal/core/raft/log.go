package raft

// log is a replica's log. Its entries after base are in memory. Of the earlier ones,
// which are only on disk, it knows the terms and the configurations.
//
//	first           base          stable        written        last
//	  |── on disk ───|── durable ───|── being ────|── not yet ───|
//	      only                         synced       taken
type log struct {
	first Position // the last entry that was forgotten
	base  Position // the last entry that was trimmed from memory
	// termEnds holds the last entry of each term that ended between first and base.
	termEnds []Position
	entries  []Entry
	// configs holds the configuration as of first, then each later one. The last
	// is in effect, so appending activates one and truncating falls back.
	configs []*Config
	// splits holds the position of each split entry in order, with those before base
	// that are known. See split.go.
	splits []Position
	// trimmed is the running byte count at base.
	trimmed int64

	commit, stable, written uint64
}

// noConfig is in effect on a replica that has yet to get its first snapshot.
var noConfig = &Config{}

// reset drops the whole log in favour of a snapshot.
func (l *log) reset(cut Cut) {
	l.base, l.entries, l.configs, l.trimmed = cut.Position, nil, []*Config{cut.Config}, 0
	l.first, l.termEnds = cut.Position, nil
	l.commit, l.written = cut.Index, cut.Index
}

func (l *log) lastIndex() uint64 { return l.base.Index + uint64(len(l.entries)) }

func (l *log) last() Position { return l.position(l.lastIndex()) }

func (l *log) entry(index uint64) *Entry { return &l.entries[index-l.base.Index-1] }

// between returns the entries after one index, through another.
func (l *log) between(after, through uint64) []Entry {
	return l.entries[after-l.base.Index : through-l.base.Index]
}

// position takes an index from first to last.
func (l *log) position(index uint64) Position {
	if index > l.base.Index {
		return Position{index, l.entry(index).Term}
	}
	for _, end := range l.termEnds {
		if index <= end.Index {
			return Position{index, end.Term}
		}
	}
	return Position{index, l.base.Term}
}

func (l *log) holds(p Position) bool {
	return p.Index >= l.base.Index && p.Index <= l.lastIndex() && l.position(p.Index) == p
}

// bytesAfter is the size of the entries in memory that follow an index.
func (l *log) bytesAfter(index uint64) int64 {
	return l.offset(l.lastIndex()) - l.offset(index)
}

func (l *log) offset(index uint64) int64 {
	if index <= l.base.Index {
		return l.trimmed
	}
	return l.entry(index).end
}

// backOff returns the highest index at which this log could agree with one
// that holds p. It may be below first, where terms are unknown.
func (l *log) backOff(p Position) uint64 {
	i := min(p.Index, l.lastIndex())
	for i > 0 && i >= l.first.Index && l.position(i).Term > p.Term {
		i--
	}
	return i
}

func (l *log) append(e Entry) {
	e.end = l.offset(l.lastIndex()) + e.Size()
	l.entries = append(l.entries, e)
	l.noteKind(&e)
}

func (l *log) noteKind(e *Entry) {
	if e.Kind == EntryConfig {
		l.configs = append(l.configs, e.Config)
	}
	if e.Kind == EntrySplit {
		l.splits = append(l.splits, Position{e.Index, e.Term})
	}
}

// truncate drops the entries after an index.
func (l *log) truncate(index uint64) {
	keep := index - l.base.Index
	clear(l.entries[keep:])
	l.entries = l.entries[:keep]
	for l.config().Index > index {
		l.configs = l.configs[:len(l.configs)-1]
	}
	l.splits = l.splitsThrough(index)
	l.written = min(l.written, index)
}

// moveBase moves base on to an entry of its own term, or to one of the next.
func (l *log) moveBase(to Position) {
	if to.Term != l.base.Term {
		l.termEnds = append(l.termEnds, l.base)
	}
	l.base = to
}

// trim drops the entries up to an index from memory.
func (l *log) trim(index uint64) {
	drop := int(index - l.base.Index)
	l.trimmed = l.offset(index)
	for i := range l.entries[:drop] {
		l.moveBase(Position{l.entries[i].Index, l.entries[i].Term})
	}
	if keep := len(l.entries) - drop; keep <= 4*drop {
		// Sliding a short tail down lets a busy log reuse one array for ever.
		copy(l.entries, l.entries[drop:])
		clear(l.entries[keep:])
		l.entries = l.entries[:keep]
	} else {
		clear(l.entries[:drop])
		l.entries = l.entries[drop:]
	}
}

// forget drops what is known of the trimmed entries up to an index.
func (l *log) forget(index uint64) {
	l.first = l.position(index)
	for len(l.termEnds) > 0 && l.termEnds[0].Index < index {
		l.termEnds = l.termEnds[1:]
	}
	for len(l.configs) > 1 && l.configs[1].Index <= index {
		l.configs = l.configs[1:]
	}
}

// config returns the configuration in effect: the newest in the log.
func (l *log) config() *Config { return l.configs[len(l.configs)-1] }

// configAt returns the configuration as of an index from first to last.
func (l *log) configAt(index uint64) *Config {
	i := len(l.configs) - 1
	for i > 0 && l.configs[i].Index > index {
		i--
	}
	return l.configs[i]
}

// First returns the last index that the disk no longer holds either.
func (n *Node) First() uint64 { return n.log.first.Index }

// Base returns the last index that is no longer in memory.
func (n *Node) Base() uint64 { return n.log.base.Index }

// Last returns the index of the log's last entry.
func (n *Node) Last() uint64 { return n.log.lastIndex() }

// Commit returns the last index known to be committed.
func (n *Node) Commit() uint64 { return n.log.commit }

// Appliable returns the last index that is both committed and durable here.
func (n *Node) Appliable() uint64 { return min(n.log.commit, n.log.stable) }

// Durable returns the last index that is durable here.
func (n *Node) Durable() uint64 { return n.log.stable }

// Entries returns the entries after one index, through another, both from Base
// to Last. The slice is valid until the log changes.
func (n *Node) Entries(after, through uint64) []Entry { return n.log.between(after, through) }

// CutAt describes the log as of an index from First to Last.
func (n *Node) CutAt(index uint64) Cut { return Cut{n.log.position(index), n.log.configAt(index)} }

// BytesAfter returns the size of the entries in memory that follow an index.
func (n *Node) BytesAfter(index uint64) int64 { return n.log.bytesAfter(index) }

// Trim drops applied entries from memory, up to an index. A member that needs
// them later gets them through Env.ReadEntries.
func (n *Node) Trim(index uint64) {
	if index > n.log.base.Index {
		n.log.trim(index)
	}
}

// Forget gives up trimmed entries, up to an index. A member that needs them later
// gets a snapshot.
func (n *Node) Forget(index uint64) {
	if index > n.log.first.Index {
		n.log.forget(index)
	}
}

// Shrink lets go of the room that a busy spell left in the log.
func (n *Node) Shrink() {
	if len(n.log.entries) == 0 {
		n.log.entries = nil
	}
	if len(n.log.termEnds) == 0 {
		n.log.termEnds = nil
	}
}
