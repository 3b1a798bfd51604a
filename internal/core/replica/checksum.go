package replica

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
)

// A checksum is the hash of a replica's image as of a checksum entry.
type checksum struct {
	index uint64
	done  bool
	sum   []byte // nil if it failed
}

// keptChecksums is how many a replica remembers for callers to collect.
const keptChecksums = 4

func (r *Replica) startChecksum(index uint64) {
	if index <= r.disk.replayed {
		return // whoever asked has been answered or has given up
	}
	x := r.extra()
	x.checksums = append(x.checksums[max(0, len(x.checksums)+1-keptChecksums):], checksum{index: index})
	r.machine.withView(r.shared.Jobs, func(v *view) {
		result, hash := checksum{index: index, done: true}, sha256.New()
		if v.writeTo(r.shared.Context, hash) == nil {
			result.sum = hash.Sum(nil)
		}
		r.worker.Post(func() {
			if c := r.findChecksum(index); c != nil {
				*c = result
			}
		})
	})
}

func (r *Replica) findChecksum(index uint64) *checksum {
	all := r.extra().checksums
	if i := slices.IndexFunc(all, func(c checksum) bool { return c.index == index }); i >= 0 {
		return &all[i]
	}
	return nil
}

func (r *Replica) checksumAt(q *codec.Request) error {
	c := r.findChecksum(q.Index)
	switch {
	case r.hang() != nil && (c == nil || !c.done):
		return errors.New(r.WhereStuck())
	case r.handed < q.Index || c != nil && !c.done:
		return raft.ErrNotYet
	case c == nil || c.sum == nil:
		return fmt.Errorf("the replica has no hash for index %d, which it passed in a snapshot or a restart", q.Index)
	}
	r.answer(q.Caller, q.Index, c.sum)
	return nil
}
