package raft

// log is the part of a replica's log that is in memory.
//
//	base          stable        written        last
//	 |── durable ───|── being ────|── not yet ───|
//	                    synced       taken
type log struct {
	base    Position // the last entry that was trimmed
	entries []Entry
	// configs holds the configuration as of base, then each later one. The last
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
	l.commit, l.written = cut.Index, cut.Index
}

func (l *log) lastIndex() uint64 { return l.base.Index + uint64(len(l.entries)) }

func (l *log) last() Position { return l.position(l.lastIndex()) }

func (l *log) entry(index uint64) *Entry { return &l.entries[index-l.base.Index-1] }

// between returns the entries after one index, through another.
func (l *log) between(after, through uint64) []Entry {
	return l.entries[after-l.base.Index : through-l.base.Index]
}

// position takes an index from base to last.
func (l *log) position(index uint64) Position {
	if index == l.base.Index {
		return l.base
	}
	return Position{index, l.entry(index).Term}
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
// that holds p. It may be below base, where terms are unknown.
func (l *log) backOff(p Position) uint64 {
	i := min(p.Index, l.lastIndex())
	for i > 0 && i >= l.base.Index && l.position(i).Term > p.Term {
		i--
	}
	return i
}

func (l *log) append(e Entry) {
	e.end = l.offset(l.lastIndex()) + e.Size()
	l.entries = append(l.entries, e)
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

// trim drops the entries up to an index.
func (l *log) trim(index uint64) {
	drop := int(index - l.base.Index)
	l.base, l.trimmed = l.position(index), l.offset(index)
	if keep := len(l.entries) - drop; keep <= 4*drop {
		// Sliding a short tail down lets a busy log reuse one array for ever.
		copy(l.entries, l.entries[drop:])
		clear(l.entries[keep:])
		l.entries = l.entries[:keep]
	} else {
		clear(l.entries[:drop])
		l.entries = l.entries[drop:]
	}
	for len(l.configs) > 1 && l.configs[1].Index <= index {
		l.configs = l.configs[1:]
	}
}

// config returns the configuration in effect: the newest in the log.
func (l *log) config() *Config { return l.configs[len(l.configs)-1] }

// configAt returns the configuration as of an index from base to last.
func (l *log) configAt(index uint64) *Config {
	i := len(l.configs) - 1
	for i > 0 && l.configs[i].Index > index {
		i--
	}
	return l.configs[i]
}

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

// CutAt describes the log as of an index from Base to Last.
func (n *Node) CutAt(index uint64) Cut { return Cut{n.log.position(index), n.log.configAt(index)} }

// BytesAfter returns the size of the entries in memory that follow an index.
func (n *Node) BytesAfter(index uint64) int64 { return n.log.bytesAfter(index) }

// Trim drops applied entries from memory, up to an index. A member that needs
// them later gets a snapshot.
func (n *Node) Trim(index uint64) {
	if index > n.log.base.Index {
		n.log.trim(index)
	}
}

// Shrink lets go of the room that a busy spell left in the log.
func (n *Node) Shrink() {
	if len(n.log.entries) == 0 {
		n.log.entries = nil
	}
}
