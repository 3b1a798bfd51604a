package engine

import (
	"sync/atomic"
	"time"
)

const (
	// longRoundTrip is the least of a long link.
	longRoundTrip = 5 * time.Millisecond
	// distanceBeats is how many heartbeats in a row must show a change, so that a busy
	// host is not taken for a distant one.
	distanceBeats = 5
)

// A distance says whether the link to a peer is long. There a few tens of KiB can cost
// what follows them several round trips, whereas on a short link they cost next to nothing.
type distance struct {
	long atomic.Bool
	// contrary counts the latest heartbeats that say otherwise. The peer's mutex guards it.
	contrary int
}

// sample takes a heartbeat's round trip, and reports whether the link has become long.
func (d *distance) sample(roundTrip time.Duration) bool {
	long := roundTrip >= longRoundTrip
	if d.contrary++; long == d.long.Load() {
		d.contrary = 0
	}
	if d.contrary < distanceBeats {
		return false
	}
	d.contrary = 0
	d.long.Store(long)
	return long
}
