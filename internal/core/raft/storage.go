package raft

// A Write is what the node needs stored, atomically and after all earlier writes.
type Write struct {
	// Seq names the write to Synced.
	Seq   uint64
	State HardState
	// Reset means that a snapshot has replaced the log before Entries.
	Reset bool
	// Entries replace any stored at the same or later indexes. The slice is
	// valid until the log changes.
	Entries []Entry
}

// disk tracks the writes that are not yet durable. The paper has a server store its state
// before it answers (Figure 2). Here the node goes on meanwhile, and only its answers wait.
//
// A write is known by its sequence number, because its last term and index can
// recur: three leaders may put X, Y and X again at one index, and the sync of
// the first X says nothing of the third.
type disk struct {
	taken, synced uint64
	// barrier is the write that holds the current term, vote and snapshot. Nothing
	// is promised to another replica before it is durable.
	barrier  uint64
	reset    bool
	unsynced []unsyncedWrite
	held     []Message
}

type unsyncedWrite struct {
	seq uint64
	// through is the last entry that the write makes durable and that is still
	// in the log.
	through uint64
}

// requireWrite asks for a write, and makes it the barrier.
func (d *disk) requireWrite() { d.barrier = d.taken + 1 }

func (d *disk) barrierSynced() bool { return d.synced >= d.barrier }

// requireReset asks for a write that replaces the stored log, and makes it the barrier.
func (n *Node) requireReset() {
	n.disk.requireWrite()
	n.disk.reset = true
}

// HardState returns the node's term, vote and commit index.
func (n *Node) HardState() HardState { return HardState{n.term, n.vote, n.log.commit} }

// TakeWrite returns what has changed since the last call, if anything must be stored.
func (n *Node) TakeWrite() (Write, bool) {
	d, l := &n.disk, &n.log
	if d.barrier <= d.taken && l.written == l.Last() {
		return Write{}, false
	}
	d.taken++
	w := Write{Seq: d.taken, State: n.HardState(), Reset: d.reset, Entries: l.Entries(l.written, l.Last())}
	d.reset, l.written = false, l.Last()
	d.unsynced = append(d.unsynced, unsyncedWrite{w.Seq, l.written})
	return w, true
}

// Synced reports that a write, and every one before it, is durable.
func (n *Node) Synced(seq uint64) {
	d := &n.disk
	d.synced = seq
	done := 0
	for ; done < len(d.unsynced) && d.unsynced[done].seq <= seq; done++ {
		n.log.durable = max(n.log.durable, d.unsynced[done].through)
	}
	d.unsynced = d.unsynced[:copy(d.unsynced, d.unsynced[done:])]
	if !d.barrierSynced() {
		return
	}
	for _, m := range d.held {
		n.send(m.To, m)
	}
	d.held = nil
	switch {
	case n.lead != nil:
		n.advanceCommit()
	case n.campaign != nil:
		n.countVotes()
	}
}

// rollBackDurable notes that what the disk holds after an index is no longer the log.
func (n *Node) rollBackDurable(index uint64) {
	n.log.durable = min(n.log.durable, index)
	for i := range n.disk.unsynced {
		f := &n.disk.unsynced[i]
		f.through = min(f.through, index)
	}
}

// maxHeld bounds the messages that wait for a stalled disk. Later ones are lost,
// as any message may be.
const maxHeld = 2 * MaxMembers

// sendAfterSync sends a message once the current term and vote are durable.
func (n *Node) sendAfterSync(to Addr, m Message) {
	if n.disk.barrierSynced() {
		n.send(to, m)
	} else if len(n.disk.held) < maxHeld {
		m.To, m.Term = to, n.term
		n.disk.held = append(n.disk.held, m)
	}
}
