package engine

import (
	"sync/atomic"
	"time"
)

const (
	// longRoundTrip is the least of a long link.
	longRoundTrip = 5 * time.Millisecond
	// firstSlowBeats is how many slow heartbeats in a row show that a new link is long.
	firstSlowBeats = 5
	// laterSlowBeats is the same for a link that has been short, and is ten election timeouts.
	// A busy host is a likelier cause than a new route, and the bulk lane's copies would make it busier.
	laterSlowBeats = 50
)

// A distance says whether the link to a peer is long. There a few tens of KiB can cost
// what follows them several round trips, whereas on a short link they cost next to nothing.
// Queues can only add to a round trip, so one quick heartbeat shows that the link is short.
// The peer's mutex guards all but long.
type distance struct {
	long      atomic.Bool
	wasShort  bool
	slowBeats int
}

// sample takes a heartbeat's round trip, and reports whether the link has become long.
func (d *distance) sample(roundTrip time.Duration) bool {
	if roundTrip < 0 { // the clock was set back
		return false
	}
	if roundTrip < longRoundTrip {
		d.wasShort, d.slowBeats = true, 0
		d.long.Store(false)
		return false
	}
	needed := firstSlowBeats
	if d.wasShort {
		needed = laterSlowBeats
	}
	d.slowBeats++
	return d.slowBeats >= needed && !d.long.Swap(true)
}
