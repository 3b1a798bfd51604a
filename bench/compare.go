package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A row is one load, and the ratio to the best of its peers that raft-host aims at.
type row struct {
	name   string
	load   load
	peers  []contender
	target float64
}

// byLatency reports whether the row compares median latency, and not throughput.
func (r row) byLatency() bool { return r.load.clients == 1 }

// score is higher for the better sample.
func (r row) score(s sample) float64 {
	if r.byLatency() {
		return 1 / s.p50.Seconds()
	}
	return s.rate
}

// figure is what the row compares: milliseconds, or requests a second.
func (r row) figure(s sample) float64 {
	if r.byLatency() {
		return s.p50.Seconds() * 1e3
	}
	return s.rate
}

func (r row) format(s sample) string {
	if r.byLatency() {
		return millis(s.p50)
	}
	return perSecond(s.rate)
}

func rows(transport string) []row {
	var (
		one  = []contender{dragonboatPebble, dragonboatTan, hashicorpRaft}
		some = []contender{dragonboatPebble, hashicorpRaft}
		// At 1,000 groups hashicorp/raft is far slower, and takes most of a minute a run.
		dragon = []contender{dragonboatPebble}
	)
	reads, large := blocking(48, 256), 1.7
	reads.reads = true
	if transport == "tcp" {
		large = 2
	}
	return []row{
		{"latency", blocking(1, 1), one, 0.5},
		{"g1-async", pipelined(1, 16), one, 3},
		{"g48-sync", blocking(48, 256), some, 12},
		{"g48-async", pipelined(48, 16), some, 7},
		{"g1000-sync", blocking(1000, 256), dragon, 30},
		{"g1000-async", pipelined(1000, 16), dragon, 22},
		{"g48-1k", pipelined(48, 1024), some, large},
		{"reads", reads, dragon, 12},
	}
}

// A comparison is the medians of a row. What did not run is zero.
type comparison struct {
	row
	ours, peer, loop sample
	peerName         string
}

func compareCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	only := flags.String("only", "", "run only the rows with these `NAMES`, separated by commas")
	asJSON := flags.Bool("json", false, "print a JSON array")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs")
	duration := flags.Duration("duration", 1500*time.Millisecond, "how long each run measures, after a warm-up of a quarter of that")
	return func(ctx context.Context, e *env) error {
		chosen, err := chooseRows(rows(e.transport), *only)
		if err != nil {
			return err
		}
		var results []comparison
		for _, r := range chosen {
			c, err := e.compare(ctx, r, *runs, *duration)
			if err != nil {
				return fmt.Errorf("%s: %w", r.name, err)
			}
			results = append(results, c)
		}
		if *asJSON {
			return printJSON(e, results)
		}
		return printComparisons(e, results)
	}
}

func chooseRows(all []row, only string) (chosen []row, _ error) {
	if only == "" {
		return all, nil
	}
	var names []string
	for _, r := range all {
		names = append(names, r.name)
	}
	for name := range strings.SplitSeq(only, ",") {
		i := slices.Index(names, name)
		if i < 0 {
			return nil, fmt.Errorf("no row is named %q: there are %s", name, strings.Join(names, ", "))
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}

// outclassed returns the share of the best peer's score under which another is not
// run again. After one round it allows for the worst of luck.
func outclassed(round int) float64 {
	if round == 0 {
		return 0.25
	}
	return 0.6
}

// slowStart is the number of groups from which dragonboat takes longer to start
// than to measure. It then has all its runs in the middle round, on one cluster.
const slowStart = 1000

// compare runs the systems by turns, so that a slow minute of the machine falls on all.
func (e *env) compare(ctx context.Context, r row, runs int, d time.Duration) (c comparison, err error) {
	e.progress("%s", r.name)
	c.row = r
	peers, samples := slices.Clone(r.peers), map[string][]sample{}
	take := func(who contender, d time.Duration, n int) {
		if err == nil {
			var more []sample
			more, err = e.trial(ctx, who, r.load, d, n)
			samples[who.name] = append(samples[who.name], more...)
		}
	}
	for round := range runs {
		if take(raftHost, d, 1); e.oursOnly {
			continue
		}
		for _, p := range peers {
			if r.load.groups < slowStart {
				take(p, d, 1)
			} else if round == (runs-1)/2 {
				take(p, d, runs)
			}
		}
		if !r.load.reads {
			take(noProtocol, d/2, 1)
		}
		for i, p := range r.peers {
			if s := median(samples[p.name]); s.rate > 0 && (i == 0 || r.score(s) > r.score(c.peer)) {
				c.peer, c.peerName = s, p.name
			}
		}
		peers = slices.DeleteFunc(peers, func(p contender) bool {
			return r.score(median(samples[p.name])) < outclassed(round)*r.score(c.peer)
		})
	}
	c.ours, c.loop = median(samples[raftHost.name]), median(samples[noProtocol.name])
	return c, err
}

func (c comparison) ratio() float64 { return c.figure(c.ours) / c.figure(c.peer) }

func printComparisons(e *env, results []comparison) error {
	t := table{{"name", "ours", "peer", "which", "ratio", "target", "", "no protocol", "of it", "our p99", "peer's p99", "our allocs", "our CPU"}}
	for _, c := range results {
		peer, which, ratio, met, peerP99, loop, share := none, none, none, "", none, none, none
		target := fmt.Sprint(">= ", c.target)
		if c.byLatency() {
			target = fmt.Sprint("<= ", c.target)
		}
		if c.peerName != "" {
			peer, which, ratio, peerP99 = c.format(c.peer), c.peerName, times(c.ratio()), millis(c.peer.p99)
			met = verdict(c.byLatency() && c.ratio() <= c.target || !c.byLatency() && c.ratio() >= c.target)
		}
		if c.loop.rate > 0 {
			loop, share = c.format(c.loop), percent(c.score(c.ours)/c.score(c.loop))
		}
		t.add(c.name, c.format(c.ours), peer, which, ratio, target, met, loop, share,
			millis(c.ours.p99), peerP99, times(c.ours.allocations), c.ours.cpu.String())
	}
	return t.print(e.out)
}

func printJSON(e *env, results []comparison) error {
	type item struct {
		Name        string  `json:"name"`
		Ours        float64 `json:"ours"`
		Peer        float64 `json:"peer,omitempty"`
		Ratio       float64 `json:"ratio,omitempty"`
		Unit        string  `json:"unit"`
		PeerName    string  `json:"peer_name,omitempty"`
		NoProtocol  float64 `json:"no_protocol,omitempty"`
		OursP99     float64 `json:"ours_p99_ms"`
		PeerP99     float64 `json:"peer_p99_ms,omitempty"`
		Allocations float64 `json:"ours_allocations"`
	}
	var items []item
	for _, c := range results {
		it := item{
			Name: c.name, Ours: c.figure(c.ours), Peer: c.figure(c.peer), Unit: "1/s", PeerName: c.peerName,
			NoProtocol: c.figure(c.loop), Allocations: c.ours.allocations,
			OursP99: c.ours.p99.Seconds() * 1e3, PeerP99: c.peer.p99.Seconds() * 1e3,
		}
		if c.peerName != "" {
			it.Ratio = c.ratio()
		}
		if c.byLatency() {
			it.Unit = "ms"
		}
		items = append(items, it)
	}
	encoder := json.NewEncoder(e.out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(items)
}
