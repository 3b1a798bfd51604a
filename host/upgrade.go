package host

import (
	"cmp"
	"context"
	"runtime/debug"
	"sync"

	"github.com/rafthost/raft-host/internal/core/telemetry"
)

// Level returns the cluster's level as stored on this host, which says what the
// hosts may send and store. It only rises, and is 1 until the host is first ready.
// A cluster starts at the highest level that all its founders support.
//
// Other hosts may hear of a rise a moment sooner. So ask before sending or storing
// something new, and accept it from others whatever the level is here.
func (h *Host) Level() uint32 { return h.mesh.Agreed().Level }

// AppVersion returns the version of the application that the cluster has agreed on:
// no member runs, or can ever again run, with a lower [Config.AppVersion]. It rises
// as [Host.Level] does, and is zero at level 1.
func (h *Host) AppVersion() uint32 { return h.mesh.Agreed().App }

// FinishUpgrade raises [Host.Level] and [Host.AppVersion], for good, to the most
// that any member supports. Call it on any host, once all run the new program. From
// then on an older program can neither open a member's directory nor join.
//
// It needs no quorum, but an answer from every member that is not removed. If one
// is down or supports less, the error is a [shard.ErrNeedsUpgrade] that names it.
// After any failure, the caller's own death included, the cluster works as before
// and the call can be made again, though some hosts may be unable to go back: see
// [Member.MinLevel].
func (h *Host) FinishUpgrade(ctx context.Context) error {
	if err := h.mesh.Raise(ctx); err != nil {
		return err
	}
	h.ids.update(ctx)
	return nil
}

// programVersion is the version of the main module, as the Go tool stamped it.
var programVersion = sync.OnceValue(func() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
})

// versions counts the members by what they run.
func (h *Host) versions() map[telemetry.Build]int64 {
	counts := map[telemetry.Build]int64{}
	for _, m := range h.mesh.Members() {
		if !m.Removed {
			counts[telemetry.Build{Version: cmp.Or(m.Release, "unknown"), MaxLevel: m.Supports.Level}]++
		}
	}
	return counts
}
