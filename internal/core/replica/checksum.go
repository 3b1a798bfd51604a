package replica

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
)

// checksums hashes a replica's state at each checksum entry, so that replicas can be compared.
type checksums struct {
	r      *Replica
	latest []checksum
}

// A checksum is the hash of a replica's image as of a checksum entry.
type checksum struct {
	index uint64
	done  bool
	sum   []byte // nil if it failed
}

// keptChecksums is how many a replica remembers for callers to collect.
const keptChecksums = 4

func (cs *checksums) start(index uint64) {
	if index <= cs.r.checkpoints.replayed {
		return // whoever asked has been answered or has given up
	}
	cs.latest = append(cs.latest[max(0, len(cs.latest)+1-keptChecksums):], checksum{index: index})
	cs.r.machine.withView(cs.r.shared.Jobs, func(v *view) {
		result, hash := checksum{index: index, done: true}, sha256.New()
		if v.writeTo(cs.r.shared.Context, hash) == nil {
			result.sum = hash.Sum(nil)
		}
		cs.r.worker.Post(func() {
			if c := cs.find(index); c != nil {
				*c = result
			}
		})
	})
}

func (cs *checksums) find(index uint64) *checksum {
	all := cs.latest
	if i := slices.IndexFunc(all, func(c checksum) bool { return c.index == index }); i >= 0 {
		return &all[i]
	}
	return nil
}

func (cs *checksums) answer(q *codec.Request) error {
	c := cs.find(q.Index)
	switch {
	case q.Index == 0 && cs.r.spec.Kind == "":
		// Create asks so at level 1, and must still found a replica that only a candidate's message made.
		cs.r.worker.Reply(codec.Reply{Shard: cs.r.id, Caller: q.Caller, Code: codec.CodeNotHere})
		return nil
	case cs.r.health.hang != nil && (c == nil || !c.done):
		return errors.New(cs.r.WhereStuck())
	case cs.r.queued < q.Index || c != nil && !c.done:
		return raft.ErrNotYet
	case c == nil || c.sum == nil:
		return fmt.Errorf("the replica has no hash for index %d, which it passed in a snapshot or a restart", q.Index)
	}
	cs.r.answer(q.Caller, q.Index, c.sum)
	return nil
}
