package explain

import (
	"cmp"
	"time"

	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

// A Cause is a kind of reason for which requests are slow.
type Cause string

// The causes.
const (
	Disk         Cause = "disk"
	Link         Cause = "link"
	Flood        Cause = "flood"
	StateMachine Cause = "state_machine"
	HotShard     Cause = "hot_shard"
	Election     Cause = "election"
	Copy         Cause = "copy"
	Pause        Cause = "pause"
	Lock         Cause = "lock"
	Unknown      Cause = "unknown"
)

// A blame is the cause of one wait, and the record that shows it.
type blame struct {
	cause Cause
	stage string
	// host is at fault. Peer is the other end of a link, or the receiver of a copy.
	host, peer *witness
	// culprit is the shard at fault, if one is.
	culprit shard.ID
	// evidence is when the sync, the call, the pause, the silence or the round trip was.
	evidence journal.Interval

	method string // of a state machine
	bytes  int64  // of a sync
	// share is the culprit's part of the load, and rate its requests or bytes in a second.
	share, rate float64
	// The rest tell the forms of one cause apart.
	busy, lossy, silent, unanswered, byBytes bool
}

// A key is what the requests of one finding have in common.
type key struct {
	cause   Cause
	host    *witness
	culprit shard.ID
}

func (b *blame) key() key {
	if b.cause == Flood || b.cause == HotShard || b.cause == Lock || b.cause == Copy {
		return key{b.cause, nil, b.culprit} // it shows on every host of the shard
	}
	return key{b.cause, b.host, b.culprit}
}

// A suspect is a blame, and how much of a wait its records cover.
type suspect struct {
	blame
	covers time.Duration
}

// strongest returns the suspect that covers the most, if that is a third of the wait or
// more. Of equals it returns the first.
func strongest(wait time.Duration, suspects ...suspect) (b blame, found bool) {
	var most time.Duration
	for _, s := range suspects {
		if s.covers > most && 3*s.covers >= wait {
			b, most = s.blame, s.covers
		}
	}
	return b, most > 0
}

// longPause is the length from which a pause is not put down to the host's load.
const longPause = 100 * time.Millisecond

func (q *inquiry) pause(stage string, h *witness, i journal.Interval) suspect {
	covers, p := h.pauses.cover(i, nil)
	if p == nil {
		return suspect{}
	}
	b := blame{cause: Pause, stage: stage, host: h, evidence: p.Interval, busy: p.Load >= .7}
	if b.busy || p.Duration() < longPause {
		if heavy, found := q.load(i).blame(stage); found {
			b = heavy
		}
	}
	return suspect{b, covers}
}

// starved blames a host that was found paused for a tenth of the seconds around an interval.
// The samples miss most short waits for a processor, so there will have been many more.
func (q *inquiry) starved(stage string, h *witness, i journal.Interval) (blame, bool) {
	l := q.load(i)
	s := q.pause(stage, h, l.Interval)
	return s.blame, s.cause != "" && 10*s.covers >= l.active && s.covers >= 3*s.evidence.Duration()
}

// floodBatch is the size from which a sync may be slow for its size alone.
const floodBatch = 256 << 10

func (q *inquiry) disk(stage string, h *witness, i journal.Interval) suspect {
	covers, s := h.syncs.cover(i, nil)
	if s == nil {
		return suspect{}
	}
	// A sync lasts through a pause, which is no fault of the disk's.
	covers -= h.paused(i)
	b := blame{cause: Disk, stage: stage, host: h, evidence: s.Interval, bytes: s.Bytes}
	// A disk is at fault by itself if it is nearly as slow without the load in question.
	slowBefore := func(t journal.Instant) bool {
		total, _ := h.syncs.cover(journal.Interval{Start: t - journal.Instant(margin), End: t}, func(o *journal.Sync) bool {
			return o.Bytes < floodBatch/4 && 2*o.Duration() >= s.Duration()
		})
		return total >= 3*s.Duration()
	}
	if s.HeaviestBytes >= floodBatch && !slowBefore(s.End) {
		l := q.load(s.Interval)
		b.cause, b.culprit, b.host = Flood, s.Heaviest, cmp.Or(l.server(s.Heaviest), h)
		b.share, b.rate = float64(s.HeaviestBytes)/float64(s.Bytes), l.bytesPerSecond(s.Heaviest)
	} else if c := q.copying(stage, i, h); c.cause != "" && !slowBefore(c.evidence.Start) {
		b = c
	} else if starved, found := q.starved(stage, h, i); found && s.Duration() < min(h.Records.Slow, 2*starved.evidence.Duration()) {
		b = starved // the log's goroutine waits for a processor like any other
	}
	return suspect{b, covers}
}

// copying blames a long copy that one of the hosts sent or received through most of an interval.
func (q *inquiry) copying(stage string, i journal.Interval, hosts ...*witness) blame {
	for _, h := range hosts {
		covers, c := h.copies.cover(i, func(c *journal.Copy) bool { return c.Duration() >= longPause })
		if c != nil && 2*covers >= i.Duration() {
			return q.blameCopy(stage, h, c)
		}
	}
	return blame{}
}

func (q *inquiry) blameCopy(stage string, h *witness, c *journal.Copy) blame {
	return blame{cause: Copy, stage: stage, host: h, peer: q.host(c.To), culprit: c.Shard, evidence: c.Interval}
}

// machine suspects the work of a shard's state machine.
func (q *inquiry) machine(stage string, h *witness, id shard.ID, i journal.Interval) suspect {
	own := func(c *journal.Call) bool { return c.Shard == id }
	covers, c := h.calls.cover(i, own)
	if c == nil {
		return suspect{}
	}
	covers -= h.paused(i)
	if c.Method == "Snapshot" || c.Method == "Restore" {
		if _, copied := h.copies.cover(c.Widen(time.Second), func(c *journal.Copy) bool { return c.Shard == id }); copied != nil {
			b := q.blameCopy(stage, h, copied)
			b.evidence = c.Interval
			return suspect{b, covers}
		}
	}
	b, l := blame{cause: StateMachine, stage: stage, host: h, culprit: id, evidence: c.Interval, method: c.Method}, q.load(i)
	if heavy, found := l.flood(stage, floodRate); found && heavy.culprit == id {
		return suspect{heavy, covers}
	}
	// A machine that is seldom at rest, and quick with each request, has too many.
	busy, _ := h.calls.cover(l.Interval, own)
	if hot, found := l.hot(stage, 0); found && hot.culprit == id && 2*busy >= l.active && busy < quickRequest*time.Duration(l.shards[id].Requests) {
		b = hot
	} else if hot, found := l.hot(stage, hotRate); found && hot.culprit == id && c.Duration() < longPause {
		b = hot
	}
	return suspect{b, covers}
}

// quickRequest is the most time that a state machine which is not slow takes for a request.
const quickRequest = 4 * time.Millisecond

func (q *inquiry) blameMachine(stage string, h *witness, id shard.ID, i journal.Interval) blame {
	if b, found := strongest(i.Duration(), q.pause(stage, h, i), q.machine(stage, h, id, i)); found {
		return b
	}
	// Other state machines may have held the pool's goroutines.
	if covers, c := h.calls.cover(i, nil); c != nil && covers >= i.Duration() {
		return q.machine(stage, h, c.Shard, i).blame
	}
	return q.lastResort(stage, h, i)
}

// blameHost is for a wait of which only the host is known.
func (q *inquiry) blameHost(stage string, h *witness, id shard.ID, i journal.Interval) blame {
	if b, found := strongest(i.Duration(), q.pause(stage, h, i), q.machine("apply", h, id, i), q.disk("leader.sync", h, i)); found {
		return b
	}
	return q.lastResort(stage, h, i)
}

func (q *inquiry) lastResort(stage string, h *witness, i journal.Interval) blame {
	if b, found := q.load(i).blame(stage); found {
		return b
	}
	if b, found := q.starved(stage, h, i); found {
		return b
	}
	return blame{cause: Unknown, stage: stage, host: h}
}

func (q *inquiry) blameQuorum(stage string, h *witness, s *journal.Served, i journal.Interval) blame {
	suspects, decider := []suspect{q.pause(stage, h, i)}, q.host(s.Decider)
	if decider == h || decider == nil && !s.Read && 10*s.Sync >= 9*s.Quorum {
		if b, found := strongest(i.Duration(), append(suspects, q.disk("leader.sync", h, i))...); found {
			return b
		}
		return q.lastResort("leader.sync", h, i)
	}
	peers := []*witness{decider}
	if decider == nil {
		peers = q.others(h)
	}
	if s.Read { // which waits for the entries before it to be synced here
		suspects = append(suspects, q.disk(stage, h, i))
	}
	for _, p := range peers {
		if covers, c := p.copies.cover(i, func(c *journal.Copy) bool { return c.Shard == s.Shard && c.To == p.ID }); c != nil {
			suspects = append(suspects, suspect{q.blameCopy(stage, p, c), covers})
		}
		if suspects = append(suspects, q.pause(stage, p, i)); !s.Read {
			suspects = append(suspects, q.disk("follower.sync", p, i))
		}
	}
	if b, found := strongest(i.Duration(), suspects...); found {
		return b
	}
	// A host that has been down for long matters only to a request that got no quorum.
	if b, found := q.blameSilence(stage, i, peers, !s.Read && decider == nil); found {
		return b
	}
	if decider != nil {
		stage = "send"
	}
	return q.blameWire(stage, h, peers, i, i.Duration())
}

// blameForward is for the time d that an attempt spent between two hosts.
func (q *inquiry) blameForward(origin, leader *witness, id shard.ID, i journal.Interval, d time.Duration) blame {
	if b, found := strongest(d, q.pause("forward", origin, i), q.pause("forward", leader, i), q.machine("apply", leader, id, i)); found {
		return b
	}
	if b, found := q.blameSilence("forward", i, []*witness{leader}, true); found {
		return b
	}
	return q.blameWire("forward", origin, []*witness{leader}, i, d)
}

// blameRouting is for the time before a request's last attempt.
func (q *inquiry) blameRouting(origin *witness, r journal.Request, i journal.Interval) (blame, bool) {
	if b, found := strongest(i.Duration()*3/2, q.pause("route", origin, i)); found {
		return b, true
	}
	if b, found := q.blameSilence("route", i, q.hosts, r.Outcome != journal.Answered && r.Routing >= r.Duration()); found {
		b.unanswered = r.Outcome != journal.Answered
		return b, true
	}
	for _, winner := range q.hosts {
		for e := range winner.elections.during(i.Widen(longPause)) {
			if e.Shard != r.Shard {
				continue
			}
			// A leader whose state machine is stuck hands over.
			for _, h := range q.others(winner) {
				if b, found := strongest(i.Duration()*3/2, q.machine("apply", h, r.Shard, i)); found {
					return b, true
				}
			}
			return blame{cause: Election, stage: "route", host: winner, evidence: e.Interval}, true
		}
	}
	return blame{}, false
}

// blameSilence finds, among some hosts, the one that the most others did not hear, and asks
// why. Unless old is set, its silence must have begun about then.
func (q *inquiry) blameSilence(stage string, i journal.Interval, among []*witness, old bool) (blame, bool) {
	unheard := q.unheard(i, old)
	var best blame
	most := 0
	for _, h := range among {
		votes, b := unheard[h.ID].observers, blame{cause: Election, stage: stage, host: h, silent: true, evidence: unheard[h.ID].gap}
		if votes > most || votes > 0 && votes == most && b.evidence.Start > best.evidence.Start {
			best, most = b, votes
		}
	}
	if most == 0 {
		return best, false
	}
	// A host whose log has stalled stops its heartbeats.
	gap := best.evidence
	if b, found := strongest(gap.Duration()*3/2, q.pause(stage, best.host, gap), q.disk("leader.sync", best.host, gap)); found {
		return b, true
	}
	return best, true
}

// An absence is how many hosts did not hear one, and the gap that the last of them noted.
type absence struct {
	observers int
	gap       journal.Interval
}

// unheard returns the hosts that others did not hear for a third of an interval. It looks at
// each record once, and not at each pair of hosts.
func (q *inquiry) unheard(i journal.Interval, old bool) map[shard.HostID]absence {
	type silent struct {
		covers  time.Duration
		longest journal.Interval
	}
	absences, peers := map[shard.HostID]absence{}, map[shard.HostID]silent{}
	for _, observer := range q.hosts {
		for s := range observer.silences.during(i) {
			d := s.Overlap(i)
			if d == 0 || !old && s.Start < i.Start-journal.Instant(margin) || 2*observer.paused(s.Interval) >= s.Duration() {
				continue
			}
			p := peers[s.Peer]
			if p.covers += d; d > p.longest.Overlap(i) {
				p.longest = s.Interval
			}
			peers[s.Peer] = p
		}
		for id, p := range peers {
			if 3*p.covers >= i.Duration() {
				absences[id] = absence{absences[id].observers + 1, p.longest}
			}
		}
		clear(peers)
	}
	return absences
}

func (q *inquiry) others(h *witness) []*witness {
	others := make([]*witness, 0, len(q.hosts))
	for _, o := range q.hosts {
		if o != h {
			others = append(others, o)
		}
	}
	return others
}
