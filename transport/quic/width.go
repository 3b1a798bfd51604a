package quic

import (
	"sync"
	"time"

	quicgo "github.com/quic-go/quic-go"
)

const (
	maxStripes = 64
	// shortRTT is the round trip below which one connection recovers from losses
	// faster than stripes could help.
	shortRTT = 2 * time.Millisecond
	// A round lasts for roundTrips round trips, and at least minRound.
	roundTrips = 4
	minRound   = 100 * time.Millisecond
	// baseLifetime is how long the least round trip is believed, since routes change.
	baseLifetime = 30 * time.Second
	// A transfer is under way in a round that carries at least transferBytes.
	transferBytes = 32 << 10
	// More stripes stay if they give trialGain times the rate in one of trialRounds.
	trialGain, trialRounds = 1.25, 3
	lossyRounds            = 8
	maxRestRounds          = 128
	heavyLoss              = 0.1
)

// A widthControl chooses how many QUIC connections carry the bulk lane to one peer.
//
// quic-go's congestion control is Reno, which takes every loss for congestion, and
// cannot be replaced. On a long path with random loss it leaves the link nearly idle,
// and n connections go n times as fast. On a full link they would only take a larger
// share of it. So, like BBR, this keeps more connections only if they raised the rate,
// and gives some up when a queue builds.
type widthControl struct {
	mu    sync.Mutex
	width width
	began time.Time
	round round
	// base is the path's round trip with no queue, as seen at baseAt.
	base           time.Duration
	baseAt, usedAt time.Time
}

// A round is what all the bulk streams to a peer saw in a few round trips.
type round struct {
	bytes int
	// waited is how long writers waited for a connection to take their bytes.
	length, waited time.Duration
	leastRTT       time.Duration
	sent, lost     uint64 // packets
}

// sample notes a connection's round trip, and its packets since the last sample.
func (w *widthControl) sample(c *quicgo.Conn, last *quicgo.ConnectionStats) {
	now := c.ConnectionStats()
	now.PacketsLost = max(now.PacketsLost, last.PacketsLost) // it falls when a packet turns up
	w.mu.Lock()
	defer w.mu.Unlock()
	if r := &w.round; now.PacketsReceived != last.PacketsReceived && (r.leastRTT == 0 || now.LatestRTT < r.leastRTT) {
		r.leastRTT = now.LatestRTT
	}
	w.round.sent += now.PacketsSent - last.PacketsSent
	w.round.lost += now.PacketsLost - last.PacketsLost
	*last = now
}

// wrote notes a write that began at the given time, and returns the number of stripes.
func (w *widthControl) wrote(bytes int, began time.Time) int {
	now := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	if now.Sub(w.usedAt) > idleTimeout {
		w.width, w.round, w.base = width{stripes: 1}, round{leastRTT: w.round.leastRTT}, 0
		w.began, w.usedAt = began, now
	}
	r := &w.round
	r.bytes, r.waited, r.length = r.bytes+bytes, r.waited+now.Sub(began), now.Sub(w.began)
	if r.leastRTT == 0 {
		return w.width.stripes
	}
	if w.base == 0 || r.leastRTT < w.base {
		w.base, w.baseAt = r.leastRTT, now
	}
	if r.length >= max(roundTrips*w.base, minRound) {
		if now.Sub(w.baseAt) > baseLifetime {
			w.base, w.baseAt = r.leastRTT, now
		}
		if r.bytes >= transferBytes {
			w.usedAt = now
		}
		w.width.adjust(*r, w.base)
		w.round, w.began = round{}, now
	}
	return w.width.stripes
}

// A width is the number of stripes, and the state of the search for a better one.
type width struct {
	stripes int
	// settling means that the number has just changed, so this round shows neither.
	settling bool
	// queued counts the latest rounds in a row that had a standing queue.
	queued int
	// lossy is positive for some rounds after a loss. Without losses, one connection's
	// window grows as it needs to.
	lossy int
	trial trial
	// rest is the rounds until the next trial, and lastRest what it was set to.
	rest, lastRest int
}

// A trial of more stripes has so many rounds left to beat the rate of fewer.
type trial struct {
	rounds, stripesBefore int
	rateBefore            float64
}

func (w *width) adjust(r round, base time.Duration) {
	if w.lossy = max(w.lossy-1, 0); r.lost > 0 {
		w.lossy = lossyRounds
	}
	if w.settling {
		w.settling = false
		return
	}
	loss := min(float64(r.lost)/float64(max(r.sent, 1)), 1)
	rate, busy := float64(r.bytes)*(1-loss)/r.length.Seconds(), r.waited > r.length/4
	if w.queued++; r.leastRTT <= base+base/4+shortRTT {
		w.queued = 0
	}
	// A full link shows as a queue that lasts or, if its buffer is small, as heavy loss.
	congested := w.queued > 1 || loss > heavyLoss
	if rate >= w.trial.rateBefore*trialGain {
		w.trial = trial{}
	}
	switch {
	case w.trial.rounds > 1 && !congested:
		w.trial.rounds--
	case w.trial.rounds > 0:
		w.lastRest = min(max(2*w.lastRest, 4), maxRestRounds)
		w.stripes, w.rest, w.trial, w.settling = w.trial.stripesBefore, w.lastRest, trial{}, true
	case congested:
		w.stripes = max(1, w.stripes*3/4)
	case w.rest > 0:
		w.rest--
	case busy && w.lossy > 0 && w.queued == 0 && base >= shortRTT && w.stripes < maxStripes:
		factor := 4
		if w.lastRest > 0 {
			factor = 2
		}
		w.trial = trial{trialRounds, w.stripes, rate}
		w.stripes, w.settling = min(factor*w.stripes, maxStripes), true
	}
}
