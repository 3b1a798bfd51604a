package insight

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// span makes one whose ID is "name@host→peer", from and to some milliseconds.
func span(id, parent string, from, to int64) Span {
	name, place, _ := strings.Cut(id, "@")
	host, peer, _ := strings.Cut(place, "→")
	return Span{
		ID: id, Parent: parent, Name: name, Host: host, Peer: peer,
		Start: time.UnixMilli(from), Duration: time.Duration(to-from) * time.Millisecond,
	}
}

func expect(t *testing.T, w Waterfall, critical []string, findings ...string) {
	t.Helper()
	var got []string
	for _, r := range w.Rows {
		if r.Critical {
			got = append(got, r.ID)
		}
	}
	if !slices.Equal(got, critical) || !slices.Equal(w.Findings, findings) {
		t.Errorf("the critical path is %q, and the findings are %q", got, w.Findings)
	}
}

func TestTheCriticalPathFollowsTheLeadersWordAndNotTheClocks(t *testing.T) {
	quorum, sync := span("quorum@a", "write@a", 1, 19), span("follower.sync@c", "write@a", -500, -485)
	quorum.Decider = "c"
	sync.Bytes, sync.Neighbour, sync.NeighbourBytes = 100<<10, 7, 90<<10
	spans := []Span{
		span("apply@a", "write@a", 19, 20), quorum, sync, sync, span("follower.sync@b", "write@a", 2, 102), span("send@a→d", "write@a", 1, 2),
		span("send@a→c", "write@a", 1, 2), span("send@a→b", "write@a", 1, 2), span("leader.sync@a", "write@a", 1, 3), span("write@a", "caller", 0, 20),
	}
	expect(t, Build("t", spans), []string{"write@a", "send@a→c", "follower.sync@c", "quorum@a", "apply@a"},
		"Longest on the critical path: follower.sync on c, 15 ms of 20 ms.",
		"Shard 7 filled 90.0 KiB of the 100.0 KiB for which follower.sync on c waited.",
		"Slowest replica: follower.sync on b took 100 ms. The quorum did not wait for it.",
		"No sync has been seen from d.")
}

func TestAFanOutWaitsForItsLastBranchAndWhatLedUpToIt(t *testing.T) {
	spans := []Span{
		span("scan@a", "", 0, 30), span("read@first", "scan@a", 0, 9), span("read@quick", "scan@a", 10, 12), span("read@slow", "scan@a", 10, 30),
		span("query@quick", "read@quick", 10, 12), span("query@slow", "read@slow", 11, 30),
	}
	expect(t, Build("t", spans), []string{"scan@a", "read@first", "read@slow", "query@slow"},
		"Longest on the critical path: query on slow, 19 ms of 30 ms.")
}

func TestARetriedRequestKeepsItsLastAttemptAndCountsTheRest(t *testing.T) {
	spans := []Span{span("write@a", "", 100, 1100), span("route@a", "write@a", 100, 1030), span("apply@b", "write@a", 1040, 1100)}
	for i := range int64(94) {
		forward, refused, route := span("forward@a→b", "write@a", 100+10*i, 101+10*i), span("write@a", "", i, i+1), span("route@a", fmt.Sprint("refused", i), i, i+1)
		forward.ID, refused.ID, refused.Error, route.ID = fmt.Sprint("forward", i), route.Parent, "busy", fmt.Sprint("route", i)
		spans = append(spans, forward, refused, route)
	}
	w := Build("t", spans)
	var rows []string
	for _, r := range w.Rows {
		rows = append(rows, fmt.Sprintf("%s %v %v %s", r.Name, r.Duration, r.Critical, r.Note))
	}
	want := []string{
		"write 93ms true 93 earlier attempts, failed: busy", "write 1ms true failed: busy", "route 1ms true ", "write 1s true ", "route 930ms true ",
		"forward 921ms false 93 earlier attempts", "forward 1ms true ", "apply 60ms true ",
	}
	if !slices.Equal(rows, want) || w.Latency != 1100*time.Millisecond {
		t.Errorf("in %v, the rows are\n%s", w.Latency, strings.Join(rows, "\n"))
	}
}
