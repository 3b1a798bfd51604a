package sim

import (
	"errors"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/swarm"
)

var errDisk = errors.New("input/output error")

func (w *world) injectFault() {
	d := w.upTo(pick(w, 300*time.Millisecond, 2*time.Second, w.tuning.longest))
	w.tuning.faults.Draw(w.random).Do(pick(w, w.hosts...), d)
}

// A fault befalls a host, or all of them, at a random moment.
type fault func(h *host, d time.Duration)

func faults() []swarm.Choice[fault] {
	return []swarm.Choice[fault]{
		{Name: "crash", Weight: 6, Do: func(h *host, _ time.Duration) { h.kill() }},
		{Name: "crash all", Weight: 1, Do: func(h *host, _ time.Duration) {
			for _, h := range h.world.hosts {
				h.kill()
			}
		}},
		{Name: "lose", Weight: 2, Do: func(h *host, _ time.Duration) { h.lose() }},
		{Name: "power cut", Weight: 3, Do: func(h *host, _ time.Duration) { h.cutPowerSoon() }},
		{Name: "failed sync", Weight: 3, Do: func(h *host, _ time.Duration) { h.failNextSync() }},
		{Name: "isolate", Weight: 4, Do: (*host).isolate},
		{Name: "partition", Weight: 3, Do: func(h *host, d time.Duration) { h.world.partition(d) }},
		{Name: "cut a link", Weight: 3, Do: (*host).cutLink},
		{Name: "pause", Weight: 3, Do: (*host).pause},
		{Name: "stall the disk", Weight: 3, Do: func(h *host, d time.Duration) {
			h.world.logf("host %d's disk stalls for %v", h.id, d)
			h.diskStuckUntil = h.world.now + d
		}},
		{Name: "stall the state machines", Weight: 3, Do: func(h *host, d time.Duration) {
			h.world.logf("host %d's state machines stall for %v", h.id, d)
			h.applyStuckUntil = h.world.now + d
		}},
		{Name: "skew", Weight: 3, Do: func(h *host, _ time.Duration) {
			w := h.world
			h.tickGap, h.clockOffset = heartbeat/2+w.upTo(3*heartbeat/2), w.upTo(2*time.Hour)-time.Hour
			w.logf("host %d ticks every %v", h.id, h.tickGap)
		}},
		{Name: "weather", Weight: 3, Do: func(h *host, _ time.Duration) { h.world.network.changeWeather() }},
	}
}

// rollOutages cuts off one host after another, until the calm.
func (w *world) rollOutages() {
	if w.calm {
		return
	}
	h, d := pick(w, w.hosts...), time.Second+w.upTo(w.tuning.longest)
	w.logf("host %d is cut off for %v", h.id, d)
	h.cutOff(d)
	w.after(d, w.rollOutages)
}

func (h *host) pause(d time.Duration) {
	h.world.logf("host %d pauses for %v", h.id, d)
	h.pausedUntil = h.world.now + d
}

func (h *host) cutLink(d time.Duration) {
	w := h.world
	peer, both := pick(w, w.hosts...), w.chance(0.5)
	w.logf("host %d cannot reach %d for %v (both ways: %v)", h.id, peer.id, d, both)
	if w.network.cut(h, peer, d); both {
		w.network.cut(peer, h, d)
	}
}

// cutOff cuts all of a host's links, both ways.
func (h *host) cutOff(d time.Duration) {
	for _, peer := range h.world.hosts {
		h.world.network.cut(h, peer, d)
		h.world.network.cut(peer, h, d)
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
	h.disk.SetHook(func(memfs.Op) error {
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
	h.disk.SetHook(func(op memfs.Op) error {
		if failed || op.Kind != memfs.OpSync {
			return nil
		}
		failed = true
		h.world.reach(SyncFailed)
		h.world.logf("host %d fails to sync %s", h.id, op.Name)
		return errDisk
	})
}
