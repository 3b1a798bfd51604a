package sim

import (
	"errors"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

var errDisk = errors.New("input/output error")

func (w *world) injectFault() {
	h := pick(w, w.hosts...)
	d := w.upTo(pick(w, 300*time.Millisecond, 2*time.Second, 5*time.Second))
	switch w.random.IntN(13) {
	case 0, 1:
		h.kill()
	case 2:
		h.cutPowerSoon()
	case 3:
		h.failNextSync()
	case 4:
		h.isolate(d)
	case 5:
		w.partition(d)
	case 6:
		peer, both := pick(w, w.hosts...), w.chance(0.5)
		w.logf("host %d cannot reach %d for %v (both ways: %v)", h.id, peer.id, d, both)
		if w.network.cut(h, peer, d); both {
			w.network.cut(peer, h, d)
		}
	case 7:
		w.logf("host %d pauses for %v", h.id, d)
		h.pausedUntil = w.now + d
	case 8:
		w.logf("host %d's disk stalls for %v", h.id, d)
		h.diskStuckUntil = w.now + d
	case 9:
		w.logf("host %d's state machines stall for %v", h.id, d)
		h.applyStuckUntil = w.now + d
	case 10:
		h.tickGap, h.clockOffset = heartbeat/2+w.upTo(3*heartbeat/2), w.upTo(2*time.Hour)-time.Hour
		w.logf("host %d ticks every %v", h.id, h.tickGap)
	case 11:
		w.network.changeWeather()
	case 12:
		if w.chance(0.3) {
			for _, h := range w.hosts {
				h.kill()
			}
		}
	}
}

func (h *host) kill() {
	if h.process != nil {
		h.crash()
	}
}

// isolate cuts a host off, in one direction or in both.
func (h *host) isolate(d time.Duration) {
	w := h.world
	mode := pick(w, "mute", "deaf", "cut off", "cut off")
	w.logf("host %d is %s for %v", h.id, mode, d)
	for _, peer := range w.hosts {
		if mode != "deaf" {
			w.network.cut(h, peer, d)
		}
		if mode != "mute" {
			w.network.cut(peer, h, d)
		}
	}
}

func (w *world) partition(d time.Duration) {
	ids, n := w.someHosts(len(w.hosts)), len(w.hosts)/2
	w.logf("hosts %d are cut off from %d for %v", ids[:n], ids[n:], d)
	for _, a := range ids[:n] {
		for _, b := range ids[n:] {
			w.network.cut(w.host(a), w.host(b), d)
			w.network.cut(w.host(b), w.host(a), d)
		}
	}
}

func (h *host) cutPowerSoon() {
	left := h.world.random.IntN(12)
	h.fs.SetHook(func(memfs.Op) error {
		if left--; left >= 0 || h.powerless {
			return nil
		}
		h.powerless = true
		h.world.reach(PowerCut)
		return memfs.ErrPowerCut
	})
}

func (h *host) failNextSync() {
	failed := false
	h.fs.SetHook(func(op memfs.Op) error {
		if failed || op.Kind != memfs.OpSync {
			return nil
		}
		failed = true
		h.world.reach(SyncFailed)
		h.world.logf("host %d fails to sync %s", h.id, op.Name)
		return errDisk
	})
}

// spite strikes at the moments that random faults would seldom hit: just after
// a leader has appended a configuration.
func (h *host) spite() {
	w := h.world
	if w.calm || !w.chance(w.tuning.spite) {
		return
	}
	d := time.Second + w.upTo(2*time.Second)
	switch w.random.IntN(4) {
	case 0:
		h.isolate(d)
	case 1:
		w.partition(d)
	default:
		w.after(w.upTo(4*time.Millisecond), h.kill)
	}
}
