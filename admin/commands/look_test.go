package commands

import (
	"slices"
	"strings"
	"testing"
)

// shardOn returns a shard whose replicas are reachable, and caught up unless lags says otherwise.
func shardOn(voters, outgoing string, lags map[string]uint64) shardReport {
	s := shardReport{ID: 1, Quorum: true, Phase: phaseStable, ConfigCommitted: true, CommitIndex: 1000, Voters: strings.Fields(voters)}
	if s.Outgoing = strings.Fields(outgoing); outgoing != "" {
		s.Phase, s.Target = phaseJoint, s.Voters
	}
	for _, host := range slices.Concat(s.Voters, s.Outgoing) {
		s.Replicas = append(s.Replicas, replicaReport{Host: host, Reachable: true, Lag: lags[host]})
	}
	return s
}

// catchingUp returns a shard that moves to a target. Its newcomers are being sent snapshots.
func catchingUp(voters, target string, lags map[string]uint64) shardReport {
	s := shardOn(voters, "", lags)
	s.Phase, s.Target = phaseCatchUp, strings.Fields(target)
	for _, host := range s.Target {
		if !slices.Contains(s.Voters, host) {
			s.Learners, s.Replicas = append(s.Learners, host), append(s.Replicas, replicaReport{Host: host, Reachable: true, Copying: true})
		}
	}
	return s
}

func TestWhatKeepsAHostFromStopping(t *testing.T) {
	with := func(s shardReport, change func(*shardReport)) shardReport {
		change(&s)
		return s
	}
	for name, c := range map[string]struct {
		shard            shardReport
		earlier          map[uint64]uint64
		unreachable      map[string][]string
		lasting, passing string
	}{
		"caught up":            {shard: shardOn("a b c", "", nil)},
		"keeping up with load": {shard: shardOn("a b c", "", map[string]uint64{"b": 50}), earlier: map[uint64]uint64{1: 950}},
		"behind under load":    {shard: shardOn("a b c", "", map[string]uint64{"b": 51}), earlier: map[uint64]uint64{1: 950}, passing: "b is behind"},
		"behind while idle":    {shard: shardOn("a b c", "", map[string]uint64{"b": 1}), earlier: map[uint64]uint64{1: 1000}, passing: "b is behind"},
		"seen only once":       {shard: shardOn("a b c", "", map[string]uint64{"b": 1}), passing: "b is behind"},
		"only itself behind":   {shard: shardOn("a b c", "", map[string]uint64{"a": 900})},
		"five spare two":       {shard: shardOn("a b c d stopping", "", nil)},
		"a peer is stopping":   {shard: shardOn("a b stopping", "", nil), passing: "stopping is stopping"},
		"a removed voter":      {shard: shardOn("a b gone", "", nil), passing: "gone is no longer"},
		"the old side":         {shard: shardOn("b c d", "a b e", map[string]uint64{"e": 9}), passing: "1 of the voters a,b,e"},
		"the new side":         {shard: shardOn("a b e", "b c d", map[string]uint64{"e": 9}), passing: "1 of the voters a,b,e"},
		"two voters":           {shard: shardOn("a b", "", nil), lasting: "only 2 voters"},
		"another's only voter": {shard: shardOn("b", "", nil)},
		"growing from one":     {shard: shardOn("a b c", "a", nil), passing: "0 of the voters a"},
		"held at one":          {shard: with(shardOn("a b c", "a", nil), func(s *shardReport) { s.Hold = true }), lasting: "only 1 voter"},
		"stuck":                {shard: with(shardOn("a b c", "", nil), func(s *shardReport) { s.Replicas[1].Stuck = true }), passing: "on b is stuck"},
		"no leader":            {shard: with(shardOn("a b c", "", nil), func(s *shardReport) { s.Quorum = false }), passing: "no leader"},
		"half of four":         {shard: shardOn("a b c stopping", "", nil), passing: "2 of the voters a,b,c,stopping would be left, and it needs 3"},
		"unreachable":          {shard: with(shardOn("a b c", "", nil), func(s *shardReport) { s.Replicas[1].Reachable = false }), passing: "b is unreachable"},
		"failed":               {shard: with(shardOn("a b c", "", nil), func(s *shardReport) { s.Replicas[1].Failure = "a bug" }), passing: "on b has stopped"},
		"copying":              {shard: with(shardOn("a b c", "", nil), func(s *shardReport) { s.Replicas[1].Copying = true }), passing: "b is being sent"},
		"outpaced":             {shard: with(shardOn("a b c", "", nil), func(s *shardReport) { s.Replicas[1].Outpaced = true }), passing: "b is behind"},
		"may be joint again":   {shard: with(shardOn("b c d", "", nil), func(s *shardReport) { s.ConfigCommitted = false }), passing: "not yet committed"},

		"a long copy":            {shard: catchingUp("a b c", "a b d", nil)},
		"a newcomer is no voter": {shard: catchingUp("a b stopping", "a b d", nil), passing: "1 of the voters a,b,stopping"},
		"a spare newcomer":       {shard: catchingUp("b c stopping", "a b c", nil)},
		"a needed newcomer":      {shard: catchingUp("b c stopping", "a b stopping", nil), passing: "after its move, 1 of the voters a,b,stopping"},
		"needed after the move":  {shard: catchingUp("a b c d stopping", "a e stopping", nil), passing: "after its move, 1 of the voters a,e,stopping"},
		"shrinking to two":       {shard: catchingUp("a b c", "a b", nil), lasting: "only 2 voters"},

		"cut off from the rest": {shard: shardOn("a b c", "", nil), unreachable: map[string][]string{"a": {"b"}}},
		"the rest are cut":      {shard: shardOn("a b c", "", nil), unreachable: map[string][]string{"c": {"b"}}, passing: "b,c would be left, and too few"},
		"five spare a cut":      {shard: shardOn("a b c d e", "", nil), unreachable: map[string][]string{"c": {"b"}}},
		"the old side is cut":   {shard: shardOn("b c d", "a b e", nil), unreachable: map[string][]string{"e": {"b", "c", "d"}}, passing: "too few"},
	} {
		troubles := map[string]string{"a": "", "b": "", "c": "", "d": "", "e": "", "stopping": "is stopping"}
		lasting, passing := look{troubles, c.unreachable, []shardReport{c.shard}, c.earlier}.needs("a")
		says := func(got reasons, want string) bool {
			return (len(got) == 0) == (want == "") && strings.Contains(got.String(), want)
		}
		if !says(lasting, c.lasting) || !says(passing, c.passing) {
			t.Errorf("%s: got %q and %q", name, []string(lasting), []string(passing))
		}
	}
}

func TestZoneWarnings(t *testing.T) {
	for _, c := range []struct{ zones, voters, want string }{
		{"-----", "a b c", ""},
		{"xyzxy", "a b c d e", ""},
		{"xx---", "a", ""},
		{"xxy", "a b c", "The loss of zone x would leave 1 shard without a quorum. Placement needs hosts in 3 zones to prevent that, and has 2."},
		{"xxyz", "a b c", "The loss of zone x would leave 1 shard without a quorum. They are pinned, or balancing has not spread them."},
	} {
		var hosts []hostReport
		for i, zone := range c.zones {
			hosts = append(hosts, hostReport{Name: "abcde"[i : i+1], Live: true, Zone: strings.Trim(string(zone), "-")})
		}
		if got := strings.Join(zoneWarnings(hosts, []shardReport{shardOn(c.voters, "", nil)}), "\n"); got != c.want {
			t.Errorf("%s in the zones %s: %q", c.voters, c.zones, got)
		}
	}
}
