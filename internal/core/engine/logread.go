package engine

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
)

// maxLogReads bounds a worker's reads of the log on disk, and so their memory.
const maxLogReads = 2

// logReads lets a worker's replicas take turns at reading entries back from the log.
type logReads struct {
	w       *worker
	running int
	waiting runq.FIFO[*managedReplica]
}

func (l *logReads) hasRoom(s *replica.Shared) bool {
	return l.running < maxLogReads && !s.Unapplied.Spent()
}

// resume flushes the replicas that have waited longest, while there is room.
func (l *logReads) resume() {
	w := l.w
	for n := l.waiting.Len(); n > 0 && l.hasRoom(w.engine.shared); n-- {
		m := l.waiting.Pop()
		m.awaitsLogRead = false
		m.Flush()
		w.touch(m)
	}
}

func (p *workerAdapter) ReadLog(plan func() replica.LogRead, done func(replica.LogRead, []raft.Entry, error)) bool {
	l, e, m := &p.worker.logReads, p.worker.engine, p.replica
	if !l.hasRoom(e.shared) {
		if !m.awaitsLogRead {
			m.awaitsLogRead = true
			l.waiting.Push(m)
		}
		return false
	}
	l.running++
	read := plan()
	e.shared.Jobs.Push(func() {
		entries, err := read.Run(e.log.wal)
		p.Post(func() {
			l.running--
			done(read, entries, err)
		})
	})
	return true
}

// noteOutpaced warns once when a follower turns out to be catching up too slowly.
func (w *worker) noteOutpaced(m *managedReplica) {
	follower := m.Outpaced().Host
	if c := &w.engine.config; follower != 0 && !m.outpaced {
		c.Logger.Warn("a replica cannot catch up, because its shard is written faster than it is copied: raise the snapshot rate, write less or split the shard",
			"shard", m.id, "peer", c.HostName(follower))
	}
	m.outpaced = follower != 0
}
