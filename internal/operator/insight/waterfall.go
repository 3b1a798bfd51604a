package insight

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/base/units"
)

// A Span is what a waterfall needs of one.
type Span struct {
	ID       string        `json:"id"`
	Parent   string        `json:"parent"`
	Name     string        `json:"name"`
	Host     string        `json:"host"`
	Start    time.Time     `json:"start"`
	Duration time.Duration `json:"duration"`
	Shard    uint64        `json:"shard,omitempty"`
	Peer     string        `json:"peer,omitempty"`
	// Decider is the host that completed a quorum.
	Decider string `json:"decider,omitempty"`
	Error   string `json:"error,omitempty"`
	// Bytes is the size of the request, or of the syncs or frames for which it
	// waited. Neighbour is the other shard with the most of them.
	Bytes          int64  `json:"bytes,omitempty"`
	Neighbour      uint64 `json:"neighbour,omitempty"`
	NeighbourBytes int64  `json:"neighbour_bytes,omitempty"`
	// Repeats, unless zero, is how many spans of earlier attempts this one stands for.
	Repeats int `json:"repeats,omitempty"`
}

func (s *Span) end() time.Time { return s.Start.Add(s.Duration) }

// A Row is a span in its place in a waterfall.
type Row struct {
	Span
	Depth  int           `json:"depth"`
	Offset time.Duration `json:"offset"`
	// Critical marks the spans for which the caller waited.
	Critical bool   `json:"critical"`
	Note     string `json:"note,omitempty"`
	// own is the part of a critical span that no other covers.
	own time.Duration
}

// A Waterfall is a trace, laid out.
type Waterfall struct {
	Trace string `json:"trace"`
	// Latency is what the caller waited. Extent includes the slower replicas.
	Latency time.Duration `json:"latency"`
	Extent  time.Duration `json:"extent"`
	Rows    []Row         `json:"rows"`
	// Findings say where the time went, in sentences.
	Findings []string `json:"findings"`
	// Awaited are the followers that were sent an entry and have shown no sync.
	Awaited []string `json:"awaited,omitempty"`
}

// Build lays out a trace's spans, which may repeat. Those whose parent is not
// among them are at the top.
func Build(trace string, spans []Span) Waterfall {
	spans = slices.Clone(spans)
	slices.SortFunc(spans, func(a, b Span) int { return cmp.Compare(a.ID, b.ID) })
	spans = slices.CompactFunc(spans, func(a, b Span) bool { return a.ID == b.ID })
	known, children := map[string]bool{}, map[string][]Span{}
	for _, s := range spans {
		known[s.ID] = true
	}
	for _, s := range spans {
		if known[s.Parent] {
			children[s.Parent] = append(children[s.Parent], s)
		} else {
			children[""] = append(children[""], s)
		}
	}
	w := Waterfall{Trace: trace}
	w.add(children, "", 0, true)
	if len(w.Rows) == 0 {
		return w
	}
	start := slices.MinFunc(w.Rows, func(a, b Row) int { return a.Start.Compare(b.Start) }).Start
	// A follower's clock may put its span before the caller's.
	called := slices.MinFunc(children[""], func(a, b Span) int { return a.Start.Compare(b.Start) }).Start
	for i := range w.Rows {
		r := &w.Rows[i]
		r.Offset = r.Start.Sub(start)
		if w.Extent = max(w.Extent, r.Offset+r.Duration); r.Depth == 0 {
			w.Latency = max(w.Latency, r.end().Sub(called))
		}
	}
	w.explain()
	return w
}

// add appends the rows under a span, and returns the time of the critical ones.
func (w *Waterfall) add(children map[string][]Span, parent string, depth int, critical bool) (covered time.Duration) {
	siblings := foldRepeats(children[parent])
	slices.SortFunc(siblings, inOrder)
	onPath, replication := criticalAmong(siblings), time.Duration(0)
	for _, s := range siblings {
		i := len(w.Rows)
		w.Rows = append(w.Rows, Row{Span: s, Depth: depth, Critical: critical && onPath[s.ID], Note: note(&s)})
		below := w.add(children, s.ID, depth+1, w.Rows[i].Critical)
		if s.Name == "send" && !slices.Contains(w.Awaited, s.Peer) &&
			!slices.ContainsFunc(siblings, func(o Span) bool { return o.Name == "follower.sync" && o.Host == s.Peer }) {
			w.Awaited = append(w.Awaited, s.Peer)
		}
		r := &w.Rows[i]
		if !r.Critical {
			continue
		}
		// The wait for a quorum spans the syncs and sends that make it up.
		if r.own = s.Duration - below; replicates(&s) {
			replication += s.Duration
			continue
		} else if s.Name == "quorum" {
			r.own, replication = r.own-replication, 0
		}
		covered += s.Duration
	}
	return covered + replication
}

var stageOrder = []string{"route", "forward", "queue", "leader.sync", "send", "quorum", "apply", "confirm", "catch_up", "query"}

// inOrder puts stages in the order of a request's way, with each follower's sync
// under the send to it, and any other spans by time.
func inOrder(a, b Span) int {
	place := func(s *Span) (rank int, follower string) {
		switch s.Name {
		case "follower.sync":
			return slices.Index(stageOrder, "send"), s.Host + "\x01"
		case "send":
			follower = s.Peer + "\x00"
		}
		return slices.Index(stageOrder, s.Name), follower
	}
	rankA, followerA := place(&a)
	rankB, followerB := place(&b)
	return cmp.Or(cmp.Compare(rankA, rankB), cmp.Compare(followerA, followerB), a.Start.Compare(b.Start), cmp.Compare(a.ID, b.ID))
}

func replicates(s *Span) bool {
	return s.Name == "leader.sync" || s.Name == "send" || s.Name == "follower.sync"
}

// criticalAmong picks, of a request's stages, all but the replicas for which the
// quorum did not wait. The leader says which it did, so no two hosts' clocks are
// compared. Of other spans it picks the last to end, the last to end before that
// one began, and so on.
func criticalAmong(siblings []Span) map[string]bool {
	var decider string
	for _, s := range siblings {
		decider = cmp.Or(s.Decider, decider)
	}
	onPath := map[string]bool{}
	var branches []Span
	for _, s := range siblings {
		switch {
		case s.Repeats > 0 && isStage(&s): // the time of earlier attempts counts as routing
		case s.Name == "send":
			onPath[s.ID] = s.Peer == decider
		case replicates(&s):
			onPath[s.ID] = s.Host == decider
		case slices.Contains(stageOrder, s.Name):
			onPath[s.ID] = true
		default:
			branches = append(branches, s)
		}
	}
	slices.SortFunc(branches, func(a, b Span) int { return b.end().Compare(a.end()) })
	var next time.Time
	for _, s := range branches {
		if next.IsZero() || !s.end().After(next) {
			onPath[s.ID], next = true, s.Start
		}
	}
	return onPath
}

// crowdedBytes is the least that a neighbour must have written to be blamed.
const crowdedBytes = 16 << 10

func dominatedByOthers(s *Span) bool {
	return s.NeighbourBytes >= crowdedBytes && 2*s.NeighbourBytes > s.Bytes
}

func note(s *Span) string {
	var parts []string
	if s.Repeats > 0 {
		parts = append(parts, units.Count(int64(s.Repeats), "earlier attempt"))
	}
	if s.Shard != 0 && s.Name != "queue" {
		parts = append(parts, fmt.Sprint("shard ", s.Shard))
	}
	if s.Decider != "" {
		parts = append(parts, "completed by "+s.Decider)
	}
	if s.Neighbour != 0 {
		parts = append(parts, fmt.Sprintf("%s, %d%% of it shard %d", units.Bytes(s.Bytes), 100*s.NeighbourBytes/max(s.Bytes, 1), s.Neighbour))
	} else if s.Bytes != 0 {
		parts = append(parts, units.Bytes(s.Bytes))
	}
	if s.Error == "waiting" {
		parts = append(parts, "still waiting")
	} else if s.Error != "" {
		parts = append(parts, "failed: "+s.Error)
	}
	return strings.Join(parts, ", ")
}

func (w *Waterfall) explain() {
	say := func(format string, args ...any) { w.Findings = append(w.Findings, fmt.Sprintf(format, args...)) }
	longest := slices.MaxFunc(w.Rows, func(a, b Row) int { return cmp.Compare(a.own, b.own) })
	step := longest.Name + " on " + longest.Host
	switch longest.Name {
	case "quorum":
		step += " (the way to the followers and back)"
	case "write", "read", "read.stale":
		step += " (between its stages: on the network, or in an attempt that got no answer)"
	}
	say("Longest on the critical path: %s, %s of %s.", step, units.Duration(longest.own), units.Duration(w.Latency))

	var straggler, crowd *Row
	for i := range w.Rows {
		r := &w.Rows[i]
		if !r.Critical && r.Name == "follower.sync" && r.Repeats == 0 && r.Duration > 2*w.Latency && (straggler == nil || r.Duration > straggler.Duration) {
			straggler = r
		}
		if r.Critical && dominatedByOthers(&r.Span) && (crowd == nil || r.Duration > crowd.Duration) {
			crowd = r
		}
	}
	if crowd != nil {
		say("Shard %d filled %s of the %s for which %s on %s waited.", crowd.Neighbour, units.Bytes(crowd.NeighbourBytes), units.Bytes(crowd.Bytes), crowd.Name, crowd.Host)
	}
	if straggler != nil {
		say("Slowest replica: follower.sync on %s took %s. The quorum did not wait for it.", straggler.Host, units.Duration(straggler.Duration))
	}
	for _, host := range w.Awaited {
		say("No sync has been seen from %s.", host)
	}
}
