package engine

import (
	"fmt"
	"io"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// StageImage stores an image for Import. A restart deletes it unless a replica has taken it.
func (e *Engine) StageImage(id shard.ID, r io.Reader) (codec.Image, error) {
	return e.shared.StageImage(id, r)
}

// RemoveImage deletes a staged image that was not given to Import.
func (e *Engine) RemoveImage(image codec.Image) { e.shared.RemoveImage(image) }

// Import makes this host's replica of a shard that begins with a snapshot, whose staged
// image it takes over. It does nothing if the host has or had a log of the shard, and
// calls done as Create does.
//
// One record holds both the replica's membership and the name of its image. So a replica
// either has all of the data or has no log, and one with no log neither serves nor leads.
func (e *Engine) Import(id shard.ID, snapshot codec.Snapshot, done func(error)) {
	e.onEachWorker(done, func(w *worker) error {
		if e.workerFor(id) != w {
			return nil
		}
		taken, err := w.replicas.importShard(id, snapshot)
		if !taken {
			e.shared.DiscardImage(snapshot.Image)
		}
		return err
	})
}

func (rs *replicaTable) importShard(id shard.ID, snapshot codec.Snapshot) (taken bool, err error) {
	spec := snapshot.Spec
	if held, ok := rs.holding(id); ok {
		held.Spec.Voters = nil // the registry has compared them
		return false, held.Check(codec.NewShard{ID: id, Kind: spec.Kind, Params: spec.Params, Imported: spec.Imported})
	}
	m := rs.get(id)
	switch self, ok := snapshot.Meta.Config.On(rs.w.self); {
	case !ok || rs.tombstones[id] != nil || !snapshot.Image.Exists():
		return false, nil
	case !rs.w.engine.HasKind(spec.Kind):
		return false, fmt.Errorf("shard %d: no state machine of kind %q is registered", id, spec.Kind)
	case m == nil:
		m = rs.add(id, self.Replica)
	case m.Raft().Self != self.Addr || !m.Running() || m.Spec().Kind != "":
		return false, nil // its leader is filling it
	}
	m.BootstrapImport(snapshot)
	rs.w.touch(m)
	rs.w.waker.wakeSoon(m)
	return true, nil
}
