package explain

import (
	"cmp"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/core/journal"
)

// A way is a slow request in stages, each with what held it up.
type way struct {
	journal.Request
	origin *witness
	stages []stage
}

// A stage has the name of the span that a traced request would have for it.
type stage struct {
	name     string
	host     *witness
	duration time.Duration
	// peer is where a request was forwarded to, or the host that completed a quorum.
	peer *witness
	blame
}

// cause returns the blame for the most time.
func (w *way) cause() blame {
	b, longest := blame{cause: Unknown, stage: "queue", host: w.origin}, time.Duration(0)
	for _, s := range w.stages {
		if s.cause == "" {
			continue
		}
		var total time.Duration
		for _, other := range w.stages {
			if other.key() == s.key() {
				total += other.duration
			}
		}
		// What is known of a part counts for more than what is not known of the rest.
		if s.cause == Unknown {
			total /= 2
		}
		if total > longest {
			b, longest = s.blame, total
		}
	}
	return b
}

// follow lays out a request that was made on a host.
func (q *inquiry) follow(origin *witness, r journal.Request) way {
	w, leader := way{Request: r, origin: origin}, q.host(r.Leader)
	if r.Lock {
		b := blame{cause: Lock, stage: "lock", host: cmp.Or(q.load(r.Interval).server(r.Shard), origin), culprit: r.Shard}
		w.stages = []stage{{name: "lock", host: origin, duration: r.Duration(), blame: b}}
		return w
	}
	attempt := r.Interval
	// Without a sign of an election, the retries were the leader's way to push back.
	if routing := (journal.Interval{Start: r.Start, End: r.Start + journal.Instant(r.Routing)}); r.Routing > 0 {
		if b, found := q.blameRouting(origin, r, routing); found {
			w.stages, attempt.Start = append(w.stages, stage{name: "route", host: origin, duration: r.Routing, blame: b}), routing.End
		}
	}
	left, first := attempt.Duration(), len(w.stages)
	for _, s := range q.standIns(origin, leader, r, attempt) {
		for _, st := range q.stagesOf(s.host, s.Served, s.host != leader && leader != nil) {
			// The stand-in may have taken longer than the request.
			st.duration = time.Duration(float64(st.duration) * min(1, float64(attempt.Duration())/float64(s.Duration())))
			st.duration = min(st.duration, left)
			w.stages, left = append(w.stages, st), left-st.duration
		}
	}
	if left > r.Duration()/64 {
		w.stages = slices.Insert(w.stages, first, q.remainder(origin, leader, r, attempt, left))
	}
	return w
}

// remainder is the part of an attempt for which no replica has accounted.
func (q *inquiry) remainder(origin, leader *witness, r journal.Request, attempt journal.Interval, d time.Duration) stage {
	switch leader {
	case nil:
		return stage{name: "route", host: origin, duration: d, blame: q.blameHost("route", origin, r.Shard, attempt)}
	case origin:
		return stage{name: "queue", host: origin, duration: d, blame: q.blameHost("queue", origin, r.Shard, attempt)}
	}
	return stage{name: "forward", host: origin, peer: leader, duration: d, blame: q.blameForward(origin, leader, r.Shard, attempt, d)}
}

// A standIn is a request that a replica followed at about the time of another.
type standIn struct {
	host *witness
	*journal.Served
}

// standIns returns the leader's record that is most like an attempt and, for a read
// that a follower answered, the follower's.
func (q *inquiry) standIns(origin, leader *witness, r journal.Request, attempt journal.Interval) (found []standIn) {
	hosts := []*witness{leader}
	if leader == nil {
		hosts = q.hosts
	} else if r.Read && origin != leader {
		hosts = append(hosts, origin)
	}
	for _, h := range hosts {
		var best *journal.Served
		var bestScore float64
		for s := range h.served.during(attempt) {
			if score := likeness(s, r, attempt); score > bestScore && (h == leader || s.Shard == r.Shard) {
				best, bestScore = s, score
			}
		}
		if best != nil {
			found = append(found, standIn{h, best})
		}
	}
	return found
}

// likeness is zero for a record that says nothing of a request.
func likeness(s *journal.Served, r journal.Request, attempt journal.Interval) float64 {
	shared := s.Overlap(attempt)
	score := float64(shared) / float64(max(1, s.Duration()+attempt.Duration()-shared))
	if s.Read != r.Read {
		score /= 2
	}
	switch {
	case s.Shard == r.Shard:
		return score
	case score >= .5 && 2*(s.Queue+s.Quorum) > s.Duration():
		return score / 4 // shards share their worker, their disk and their links
	}
	return 0
}

func (q *inquiry) stagesOf(h *witness, s *journal.Served, follower bool) []stage {
	proposed := s.Start + journal.Instant(s.Queue)
	ready := proposed + journal.Instant(s.Quorum)
	queue, quorum, machine := journal.Interval{Start: s.Start, End: proposed}, journal.Interval{Start: proposed, End: ready}, journal.Interval{Start: ready, End: s.End}
	quorumName, machineName := "quorum", "apply"
	if s.Read {
		if quorumName, machineName = "confirm", "query"; follower {
			quorumName = "catch_up"
		}
	}
	stages := []stage{
		{name: "queue", host: h, duration: s.Queue}, {name: quorumName, host: h, duration: s.Quorum, peer: q.host(s.Decider)},
		{name: machineName, host: h, duration: machine.Duration()},
	}
	// The short stages are not worth a search.
	if s.Queue > s.Duration()/8 {
		stages[0].blame = q.blameHost("queue", h, s.Shard, queue)
	}
	if s.Quorum > s.Duration()/8 {
		stages[1].blame = q.blameQuorum(quorumName, h, s, quorum)
	}
	if machine.Duration() > s.Duration()/8 {
		stages[2].blame = q.blameMachine(machineName, h, s.Shard, machine)
	}
	return stages
}
