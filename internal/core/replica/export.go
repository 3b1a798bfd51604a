package replica

import (
	"bytes"
	"context"
	"io"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/export"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// An Export is a replica's state at one index, on its way out of the cluster.
type Export struct {
	view      *view
	spec      codec.ShardSpec
	unwritten bool
}

// Export takes a view that includes an index, or reports false if the replica cannot give
// one at once. It offers the view to take, which must not wait long. If take reports true,
// the taker must call [Export.Send] once, before the engine is closed.
func (r *Replica) Export(index uint64, take func(Export) bool) bool {
	if !r.Serving() || r.queued < index {
		return false
	}
	m, spec := r.machine, r.spec
	m.enqueueFunc(func() {
		if v := m.openView(SendPool, m.table.WithoutResults()); !take(Export{v, spec, m.table.Clock(0) == 0}) {
			m.shared.Jobs.Push(v.close)
		}
	})
	return true
}

// Send writes the export, and lets go of the view.
func (e Export) Send(ctx context.Context, w io.Writer) error {
	v := e.view
	if v == nil {
		return errFailed
	}
	defer v.close()
	header := &wire.ExportHeader{
		Shard: uint64(v.machine.info.ID), Kind: e.spec.Kind, Params: e.spec.Params, Index: v.meta.Index, Term: v.meta.Term,
		AppVersion: v.machine.shared.AppVersion(), Claim: v.claim, Table: v.table, Unwritten: e.unwritten,
	}
	v.table = nil // so that only the state machine's own bytes follow the header
	return export.Write(w, header, func(w io.Writer) error { return v.writeTo(ctx, w) })
}

// StageImage stores an image that no record names yet, inline if it is small.
func (s *Shared) StageImage(id shard.ID, r io.Reader) (codec.Image, error) {
	start, err := io.ReadAll(io.LimitReader(r, int64(s.InlineBytes)+1))
	if err != nil || len(start) <= s.InlineBytes {
		return codec.Image{Inline: start}, err
	}
	return s.SpoolImage(id, io.MultiReader(bytes.NewReader(start), r))
}

// BootstrapImport makes a replica that has no log one of the first members of a shard
// that begins with a snapshot.
func (r *Replica) BootstrapImport(snapshot codec.Snapshot) {
	r.BootstrapChild(snapshot)
	r.checkpoints.claim = snapshot.Claim
	m := r.machine
	m.enqueueFunc(func() {
		m.guard(func() error {
			if err := m.open(); err != nil {
				return err
			}
			return m.reserveFor(snapshot)
		})
	})
}

// reserveFor reserves the keys of a snapshot that the log holds. One that was imported as
// raw bytes has no claim, and covers the keys that the shard's parameters give it.
func (m *Machine) reserveFor(snapshot codec.Snapshot) error {
	if len(snapshot.Claim) == 0 && snapshot.Spec.Imported != 0 {
		return m.mustReserve(m.claim())
	}
	return m.mustReserve(snapshot.Claim)
}
