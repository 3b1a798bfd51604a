package raft

// A Log is a replica's log. Its exported methods only read it.
//
// The latest entries are in memory. Earlier ones have been evicted and are only on
// disk, though their terms and configurations are still known here. The earliest have
// been compacted away, and a snapshot stands for them.
//
//	compacted      evicted        durable       written         last
//	    |── on disk ──|── on disk ───|── being ────|── not yet ───|
//	        only          and here       synced        written
//
// Invariant: compacted ≤ evicted ≤ commit ≤ last, so only committed entries, which
// never change, leave memory.
type Log struct {
	compacted, evicted Position
	// termEnds holds the last entry of each term that ended between those two.
	termEnds []Position
	entries  []Entry
	// configs holds the configuration as of compacted, then each later one. The last
	// is in effect, so appending one activates it and truncating falls back (§6).
	configs []*Config
	// splits holds the position of each split entry in order, with the compacted
	// ones that are known. See split.go.
	splits []Position
	// evictedBytes is the running count of bytes at evicted.
	evictedBytes int64

	commit, durable, written uint64
}

// noConfig is in effect on a replica that has yet to get its first snapshot.
var noConfig = &Config{}

// reset drops the whole log in favour of a snapshot.
func (l *Log) reset(meta SnapshotMeta) {
	l.evicted, l.entries, l.configs, l.evictedBytes = meta.Position, nil, []*Config{meta.Config}, 0
	l.compacted, l.termEnds = meta.Position, nil
	l.commit, l.written = meta.Index, meta.Index
}

// Last returns the index of the last entry.
func (l *Log) Last() uint64 { return l.evicted.Index + uint64(len(l.entries)) }

func (l *Log) lastPosition() Position { return l.position(l.Last()) }

func (l *Log) entry(index uint64) *Entry { return &l.entries[index-l.evicted.Index-1] }

// Entries returns the entries after one index, through another, both from Evicted to
// Last. The slice is valid until the log changes.
func (l *Log) Entries(after, through uint64) []Entry {
	return l.entries[after-l.evicted.Index : through-l.evicted.Index]
}

// position takes an index from compacted to last.
func (l *Log) position(index uint64) Position {
	if index > l.evicted.Index {
		return Position{index, l.entry(index).Term}
	}
	for _, end := range l.termEnds {
		if index <= end.Index {
			return Position{index, end.Term}
		}
	}
	return Position{index, l.evicted.Term}
}

func (l *Log) holds(p Position) bool {
	return p.Index >= l.evicted.Index && p.Index <= l.Last() && l.position(p.Index) == p
}

// BytesAfter returns the size of the entries in memory that follow an index.
func (l *Log) BytesAfter(index uint64) int64 {
	return l.offset(l.Last()) - l.offset(index)
}

func (l *Log) offset(index uint64) int64 {
	if index <= l.evicted.Index {
		return l.evictedBytes
	}
	return l.entry(index).end
}

// backOff returns the highest index at which this log could agree with one
// that holds p. It may be below compacted, where terms are unknown.
func (l *Log) backOff(p Position) uint64 {
	i := min(p.Index, l.Last())
	for i > 0 && i >= l.compacted.Index && l.position(i).Term > p.Term {
		i--
	}
	return i
}

func (l *Log) append(e Entry) {
	e.end = l.offset(l.Last()) + e.Size()
	l.entries = append(l.entries, e)
	l.noteKind(&e)
}

func (l *Log) noteKind(e *Entry) {
	if e.Kind == EntryConfig {
		l.configs = append(l.configs, e.Config)
	}
	if e.Kind == EntrySplit {
		l.splits = append(l.splits, Position{e.Index, e.Term})
	}
}

// truncate drops the entries after an index. If a configuration is among them, the
// one before it takes effect again. That is safe because only uncommitted entries are
// dropped, and nothing that cannot be undone happens before a configuration commits: a
// newcomer is not addressed (see addressable), and no member is removed (see commitTo).
// Its quorums also overlap those of any rival configuration (see mayReconfigure).
func (l *Log) truncate(index uint64) {
	keep := index - l.evicted.Index
	clear(l.entries[keep:])
	l.entries = l.entries[:keep]
	for l.Config().Index > index {
		l.configs = l.configs[:len(l.configs)-1]
	}
	l.splits = l.splitsThrough(index)
	l.written = min(l.written, index)
}

// evictTo moves evicted on to an entry of its own term, or to one of the next.
func (l *Log) evictTo(to Position) {
	if to.Term != l.evicted.Term {
		l.termEnds = append(l.termEnds, l.evicted)
	}
	l.evicted = to
}

// evict drops the entries up to an index from memory.
func (l *Log) evict(index uint64) {
	drop := int(index - l.evicted.Index)
	l.evictedBytes = l.offset(index)
	for i := range l.entries[:drop] {
		l.evictTo(Position{l.entries[i].Index, l.entries[i].Term})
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

// compact drops what is known of the evicted entries up to an index.
func (l *Log) compact(index uint64) {
	l.compacted = l.position(index)
	for len(l.termEnds) > 0 && l.termEnds[0].Index < index {
		if l.termEnds = l.termEnds[1:]; len(l.termEnds) == 0 {
			l.termEnds = nil
		}
	}
	for len(l.configs) > 1 && l.configs[1].Index <= index {
		l.configs = l.configs[1:]
	}
}

// Config returns the configuration in effect: the newest in the log, committed or not (§6).
func (l *Log) Config() *Config { return l.configs[len(l.configs)-1] }

// configAt returns the configuration as of an index from compacted to last.
func (l *Log) configAt(index uint64) *Config {
	i := len(l.configs) - 1
	for i > 0 && l.configs[i].Index > index {
		i--
	}
	return l.configs[i]
}

// Compacted returns the last index that the disk no longer holds either.
func (l *Log) Compacted() uint64 { return l.compacted.Index }

// Evicted returns the last index that is no longer in memory.
func (l *Log) Evicted() uint64 { return l.evicted.Index }

// Commit returns the last index known to be committed.
func (l *Log) Commit() uint64 { return l.commit }

// Durable returns the last index that is durable here.
func (l *Log) Durable() uint64 { return l.durable }

// Appliable returns the last index that is both committed and durable here.
func (l *Log) Appliable() uint64 { return min(l.commit, l.durable) }

// MetaAt describes a snapshot at an index from Compacted to Last.
func (l *Log) MetaAt(index uint64) SnapshotMeta {
	return SnapshotMeta{l.position(index), l.configAt(index)}
}

// Evict drops applied entries from memory, up to an index. A member that needs them
// later gets them through Env.ReadEntries.
func (n *Node) Evict(index uint64) {
	if index > n.log.evicted.Index {
		n.log.evict(index)
	}
}

// Compact gives up evicted entries, up to an index. A member that needs them later
// gets a snapshot (§7).
func (n *Node) Compact(index uint64) {
	if index > n.log.compacted.Index {
		n.log.compact(index)
	}
}
