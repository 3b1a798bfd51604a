package explain

import (
	"cmp"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/core/journal"
)

const (
	// lostPacket is about the least delay that sending a packet again causes.
	lostPacket = 20 * time.Millisecond
	// steadyTrips is how many like round trips show that a link is slow all the time.
	steadyTrips = 6
)

type linkAt struct {
	a, b   *witness
	second journal.Instant
}

// A linkState is the slow round trips between two hosts in the seconds around one, but for
// those that a pause of either host explains.
type linkState struct {
	trips []journal.Interval // shortest first
}

func (q *inquiry) link(a, b *witness, i journal.Interval) *linkState {
	if a.ID > b.ID {
		a, b = b, a
	}
	second := secondAround(i)
	at := linkAt{a, b, second.Start}
	if l := q.links[at]; l != nil {
		return l
	}
	l := new(linkState)
	for _, ends := range [][2]*witness{{a, b}, {b, a}} {
		trips := ends[0].roundTrips[ends[1].ID]
		for t := range trips.during(second.Widen(margin - time.Second)) {
			// The first half of a round trip was with the heartbeat before, up to a few ticks earlier.
			if 2*(a.paused(t.Widen(2*longPause))+b.paused(t.Widen(2*longPause))) < t.Duration() {
				l.trips = append(l.trips, t.Interval)
			}
		}
	}
	slices.SortFunc(l.trips, func(a, b journal.Interval) int { return cmp.Compare(a.Duration(), b.Duration()) })
	q.links[at] = l
	return l
}

// explaining returns the round trips that were slow enough to go with a wait.
func (l *linkState) explaining(wait time.Duration) []journal.Interval {
	from, _ := slices.BinarySearchFunc(l.trips, min(wait/4, lostPacket), func(t journal.Interval, d time.Duration) int { return cmp.Compare(t.Duration(), d) })
	return l.trips[from:]
}

// steady reports whether the middle half of the round trips are alike, and as long as a wait needs.
func steady(trips []journal.Interval, wait time.Duration) bool {
	n := len(trips)
	return n >= steadyTrips && 4*trips[n*3/4].Duration() < 5*trips[n/4].Duration() && 3*trips[n/2].Duration() >= wait
}

// blameWire is for a wait of h for one of its peers, when neither was slow itself.
func (q *inquiry) blameWire(stage string, h *witness, peers []*witness, i journal.Interval, wait time.Duration) blame {
	var peer *witness
	var trips []journal.Interval
	for _, p := range peers {
		if t := q.link(h, p, i).explaining(wait); len(t) > len(trips) {
			peer, trips = p, t
		}
	}
	// A link that was slow before a copy, or is slow all the time, is so whatever it carries.
	if b := q.copying(stage, i, append([]*witness{h}, peers...)...); b.cause != "" && (peer == nil || !q.slowBefore(h, peer, b.evidence.Start, wait)) {
		return b
	}
	isSteady := steady(trips, wait)
	if b, found := q.load(i).flood(stage, linkFloodRate); found && !isSteady && len(trips) >= 2 {
		return b
	}
	if len(trips) < 2 {
		if len(peers) == 1 {
			h = peers[0]
		}
		return q.lastResort(stage, h, i)
	}
	b := blame{cause: Link, stage: stage, host: peer, peer: h, evidence: trips[len(trips)/2], lossy: !isSteady}
	// The fault is at the end whose other links are slow too.
	if q.slowTrips(h, i, wait) > q.slowTrips(peer, i, wait) {
		b.host, b.peer = h, peer
	}
	return b
}

func (q *inquiry) slowBefore(a, b *witness, t journal.Instant, wait time.Duration) bool {
	n := 0
	for _, trip := range q.link(a, b, journal.Interval{Start: t, End: t}).explaining(wait) {
		if trip.End < t {
			n++
		}
	}
	return n >= steadyTrips
}

func (q *inquiry) slowTrips(h *witness, i journal.Interval, wait time.Duration) (n int) {
	for _, p := range q.others(h) {
		n += len(q.link(h, p, i).explaining(wait))
	}
	return n
}
