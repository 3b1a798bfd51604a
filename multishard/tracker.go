package multishard

import (
	"maps"
	"sync"

	"github.com/rafthost/raft-host/shard"
)

// A Tracker knows which of one host's replicas have transactions, so that the cluster can finish
// those whose callers have died without asking every shard. It outlasts state machines that are
// closed while they sleep. Give it to cluster.Space and to each [Participant.Track]. The zero value
// is ready to use, and it is safe for concurrent use.
type Tracker struct {
	mu      sync.Mutex
	periods uint64
	busy    map[shard.ID]uint64
}

func (t *Tracker) set(id shard.ID, busy bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !busy {
		delete(t.busy, id)
	} else if t.busy[id] == 0 {
		if t.periods++; t.busy == nil {
			t.busy = map[shard.ID]uint64{}
		}
		t.busy[id] = t.periods
	}
}

// Busy is for package cluster. It returns the shards that are not [Participant.Idle], each with a
// number that stays the same until it is.
func (t *Tracker) Busy() map[shard.ID]uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.busy)
}

// Forget is for a replica whose state is destroyed, or replaced by one without a participant.
func (t *Tracker) Forget(id shard.ID) { t.set(id, false) }

type tracking struct {
	tracker  *Tracker
	id       shard.ID
	reported bool
}

// Track has the participant keep a tracker informed. Call it whenever a replica gets a participant:
// when it is opened, and after a snapshot.
func (p *Participant) Track(t *Tracker, id shard.ID) {
	p.tracking = tracking{t, id, !p.Idle()}
	t.set(id, p.reported)
}

func (p *Participant) report() {
	if p.tracker != nil && p.reported == p.Idle() {
		p.reported = !p.reported
		p.tracker.set(p.id, p.reported)
	}
}
