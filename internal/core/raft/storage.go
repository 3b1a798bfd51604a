package raft

// A Write is what the node needs stored, atomically and after all earlier writes.
type Write struct {
	// Seq names the write to Synced.
	Seq   uint64
	State State
	// Reset means that a snapshot has replaced the log before Entries.
	Reset bool
	// Entries replace any stored at the same or later indexes. The slice is
	// valid until the log changes.
	Entries []Entry
}

// disk tracks the writes that are not yet durable.
//
// A write is known by its sequence number, because its last term and index can
// recur: three leaders may put X, Y and X again at one index, and the sync of
// the first X says nothing of the third.
type disk struct {
	taken, synced uint64
	// barrier is the write that holds the current term, vote and base. Nothing
	// is promised to another replica before it is durable.
	barrier uint64
	reset   bool
	flying  []flight
	held    []Message
}

type flight struct {
	seq uint64
	// through is the last entry that the write makes durable and that is still
	// in the log.
	through uint64
}

// touch asks for a write, and makes it the barrier.
func (d *disk) touch() { d.barrier = d.taken + 1 }

func (d *disk) settled() bool { return d.synced >= d.barrier }

// RequireWrite makes the node promise nothing until its next write is durable.
// With reset, that write is marked as holding a new base.
func (n *Node) RequireWrite(reset bool) {
	n.disk.touch()
	n.disk.reset = n.disk.reset || reset
}

// State returns the node's term, vote and commit index.
func (n *Node) State() State { return State{n.term, n.vote, n.log.commit} }

// TakeWrite returns what has changed since the last call, if anything must be stored.
func (n *Node) TakeWrite() (Write, bool) {
	d, l := &n.disk, &n.log
	if d.barrier <= d.taken && l.written == l.lastIndex() {
		return Write{}, false
	}
	d.taken++
	w := Write{Seq: d.taken, State: n.State(), Reset: d.reset, Entries: l.between(l.written, l.lastIndex())}
	d.reset, l.written = false, l.lastIndex()
	d.flying = append(d.flying, flight{w.Seq, l.written})
	return w, true
}

// Synced reports that a write, and every one before it, is durable.
func (n *Node) Synced(seq uint64) {
	d := &n.disk
	d.synced = seq
	landed := 0
	for ; landed < len(d.flying) && d.flying[landed].seq <= seq; landed++ {
		n.log.stable = max(n.log.stable, d.flying[landed].through)
	}
	d.flying = d.flying[:copy(d.flying, d.flying[landed:])]
	if !d.settled() {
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

// distrust notes that what the disk holds after an index is no longer the log.
func (n *Node) distrust(index uint64) {
	n.log.stable = min(n.log.stable, index)
	for i := range n.disk.flying {
		f := &n.disk.flying[i]
		f.through = min(f.through, index)
	}
}

// maxHeld bounds the messages that wait for a stalled disk. Later ones are lost,
// as any message may be.
const maxHeld = 2 * MaxMembers

// promise sends a message once the current term and vote are durable.
func (n *Node) promise(to Addr, m Message) {
	if n.disk.settled() {
		n.send(to, m)
	} else if len(n.disk.held) < maxHeld {
		m.To, m.Term = to, n.term
		n.disk.held = append(n.disk.held, m)
	}
}
