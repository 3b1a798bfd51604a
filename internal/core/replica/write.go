package replica

import (
	"slices"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	// entryBytes is where a run of commands is cut into an entry of its own.
	entryBytes = 256 << 10
	// commandOverhead is about what a command's header takes in an entry.
	commandOverhead = 8
	// entryHeadBytes is room for an entry's time and its first command's identity.
	entryHeadBytes = 32
)

// writes are a leader's commands on their way to the state machine. All that
// arrive in one turn share an entry, so the protocol's cost is paid once for them.
type writes struct {
	// gathered are the commands of the entry to come.
	gathered      []codec.Command
	gatheredBytes int64
	versions      codec.Versions
	// callers has those of every proposed command, and then of the gathered.
	callers  runq.FIFO[codec.Caller]
	proposed runq.FIFO[proposal]
}

type proposal struct {
	index    uint64
	commands int
}

func (w *writes) shrink() {
	w.gathered = nil
	w.callers.Shrink()
	w.proposed.Shrink()
}

func (r *Replica) write(q *codec.Request) error {
	if err := r.node.Accepting(); err != nil {
		return err
	}
	w, s := &r.writes, r.shared
	size := int64(len(q.Data)) + commandOverhead
	if !s.Uncommitted.Admits(r.Log().BytesAfter(r.handed)+w.gatheredBytes, size) ||
		!s.Unapplied.Admits(r.unapplied(), size) || !s.Unsynced.Admits(0, size) {
		return shard.ErrBusy
	}
	w.gathered = append(w.gathered, q.Command)
	w.callers.Push(q.Caller)
	// The caller may have heard of a rise before this host.
	w.versions.App = max(w.versions.App, uint32(q.Index))
	if w.gatheredBytes += size; w.gatheredBytes >= entryBytes {
		r.propose()
	}
	return nil
}

// propose turns the gathered commands into an entry. Those bytes go to the log,
// to every follower and to the state machine.
func (r *Replica) propose() {
	w := &r.writes
	if len(w.gathered) == 0 {
		return
	}
	w.versions.App = max(w.versions.App, r.shared.AppVersion())
	data := make([]byte, 0, entryHeadBytes+int64(len(w.versions.Fields))+w.gatheredBytes)
	data = codec.AppendVersionedCommands(data, r.shared.Now().UnixMicro(), w.versions, w.gathered)
	index, err := r.node.Propose(raft.EntryCommands, data)
	if err != nil {
		r.refuseGathered(err)
		return
	}
	w.proposed.Push(proposal{index, len(w.gathered)})
	clear(w.gathered)
	w.gathered, w.gatheredBytes = w.gathered[:0], 0
}

// refuseGathered gives back the commands that never reached the log.
func (r *Replica) refuseGathered(err error) {
	w := &r.writes
	all := w.callers.All()
	proposed := all[:len(all)-len(w.gathered)]
	for _, c := range all[len(proposed):] {
		r.refuse(c, err)
	}
	w.gathered, w.gatheredBytes, w.callers = nil, 0, runq.FIFO[codec.Caller]{}
	for _, c := range proposed {
		w.callers.Push(c)
	}
}

// abandonWrites tells callers at once that their entries' fate is out of this
// replica's hands. They retry, and the table of results sorts it out.
func (r *Replica) abandonWrites() {
	r.refuseGathered(raft.ErrNotLeader)
	for _, c := range r.writes.callers.All() {
		r.refuse(c, errLost)
	}
	r.writes = writes{}
}

// handEntry gives the machine a committed entry, with its callers if they wait here.
func (r *Replica) handEntry(e raft.Entry) {
	w := &r.writes
	var n int
	if w.proposed.Len() > 0 && w.proposed.Front().index == e.Index {
		n = w.proposed.Pop().commands
	}
	switch callers := w.callers.All()[:n]; e.Kind {
	case raft.EntrySplit:
		r.handSplit(e, slices.Clone(callers))
	case raft.EntryChecksum:
		r.machine.enqueueEntry(e, callers)
		r.startChecksum(e.Index)
	default:
		r.machine.enqueueEntry(e, callers)
	}
	w.callers.Drop(n)
}
