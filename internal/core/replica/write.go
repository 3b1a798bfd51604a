package replica

import (
	"github.com/rafthost/raft-host/internal/base/inplace"
	"github.com/rafthost/raft-host/internal/base/numbering"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	// entryBytes is where a run of commands is cut into an entry of its own.
	entryBytes = 256 << 10
	// entryCommands is where it is cut by number, so that what is made for each command on
	// its way through the state machine stays in the processor's cache.
	entryCommands = 512
	// commandOverhead is about what a command's header takes in an entry.
	commandOverhead = 8
	// entryHeadBytes is room for an entry's time and its first command's identity.
	entryHeadBytes = 32
)

// This does not compile if an entry could hold more commands than can be numbered.
const _ uint = numbering.MaxCommands - entryCommands

// writes are a leader's commands on their way to the state machine. All that
// arrive in one turn share an entry, so the protocol's cost is paid once for them.
type writes struct {
	r *Replica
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

func (w *writes) add(q *codec.Request) error {
	if err := w.r.node.Accepting(); err != nil {
		return err
	}
	s := w.r.shared
	size := int64(len(q.Data)) + commandOverhead
	if !s.Uncommitted.Admits(w.r.Log().BytesAfter(w.r.queued)+w.gatheredBytes, size) ||
		!s.Unapplied.Admits(w.r.unapplied(), size) || !s.Unsynced.Admits(0, size) {
		return shard.ErrBusy
	}
	c := inplace.Append(&w.gathered)
	c.ID.Client, c.ID.Seq, c.ID.Floor, c.ID.Since, c.After, c.Trace, c.Data = q.ID.Client, q.ID.Seq, q.ID.Floor, q.ID.Since, q.After, q.Trace, q.Data
	w.callers.Push(q.Caller)
	// The caller may have heard of a rise before this host.
	w.versions.App = max(w.versions.App, uint32(q.Index))
	if w.gatheredBytes += size; w.gatheredBytes >= entryBytes || len(w.gathered) == entryCommands {
		w.propose()
	}
	return nil
}

// propose turns the gathered commands into an entry. Those bytes go to the log,
// to every follower and to the state machine.
func (w *writes) propose() {
	if len(w.gathered) == 0 {
		return
	}
	w.versions.App = max(w.versions.App, w.r.shared.AppVersion())
	data := make([]byte, 0, entryHeadBytes+int64(len(w.versions.Fields))+w.gatheredBytes)
	data = codec.AppendVersionedCommands(data, w.r.shared.Now().UnixMicro(), w.versions, w.gathered)
	index, err := w.r.node.Propose(raft.EntryCommands, data)
	if err != nil {
		w.refuseGathered(err)
		return
	}
	w.proposed.Push(proposal{index, len(w.gathered)})
	clear(w.gathered)
	w.gathered, w.gatheredBytes = w.gathered[:0], 0
}

// refuseGathered gives back the commands that never reached the log.
func (w *writes) refuseGathered(err error) {
	all := w.callers.All()
	proposed := all[:len(all)-len(w.gathered)]
	for _, c := range all[len(proposed):] {
		w.r.refuse(c, err)
	}
	w.gathered, w.gatheredBytes, w.callers = nil, 0, runq.FIFO[codec.Caller]{}
	for _, c := range proposed {
		w.callers.Push(c)
	}
}

// abandon tells callers at once that their entries' fate is out of this
// replica's hands. They retry, and the table of results sorts it out.
func (w *writes) abandon() {
	w.refuseGathered(raft.ErrNotLeader)
	for _, c := range w.callers.All() {
		w.r.refuse(c, errLost)
	}
	*w = writes{r: w.r}
}

// callersOf returns the callers of a committed entry's commands, if they wait here. The
// slice is valid until the next change.
func (w *writes) callersOf(index uint64) []codec.Caller {
	if w.proposed.Len() == 0 || w.proposed.Front().index != index {
		return nil
	}
	return w.callers.All()[:w.proposed.Front().commands]
}

// dropOldest forgets the entry whose callers the state machine has taken over.
func (w *writes) dropOldest() { w.callers.Drop(w.proposed.Pop().commands) }

// addCaller has a request answered when the state machine reaches its entry.
func (w *writes) addCaller(index uint64, c codec.Caller) {
	w.callers.Push(c)
	w.proposed.Push(proposal{index, 1})
}
