package main

import (
	"context"
	"flag"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"
)

func scaleCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	groups := sizes{1, 10, 100, 1000, 10000}
	flags.Var(&groups, "groups", "the `NUMBERS` of busy groups")
	peerLimit := positiveFlag(flags, "peer-limit", 1000, "run dragonboat with up to `N` groups; it takes minutes to start 10,000")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs")
	duration := flags.Duration("duration", time.Second, "how long each run measures")
	svg := flags.String("svg", "", "draw a chart in `FILE`")
	return func(ctx context.Context, e *env) error {
		var results []comparison
		t := table{{"groups", "ours", "dragonboat", "ratio", "no protocol", "our CPU", "its CPU"}}
		for _, n := range groups {
			r := row{name: strconv.Itoa(n), load: pipelined(n, 16)}
			if n <= *peerLimit {
				r.peers = append(r.peers, dragonboatPebble)
			}
			if n == 1 {
				r.peers = append(r.peers, dragonboatTan)
			}
			c, err := e.compare(ctx, r, *runs, *duration)
			if err != nil {
				return fmt.Errorf("%d groups: %w", n, err)
			}
			results = append(results, c)
			peer, ratio, loop, cpu := none, none, none, none
			if c.peerName != "" {
				peer, ratio, cpu = perSecond(c.peer.rate), times(c.ratio()), c.peer.cpu.String()
			}
			if c.loop.rate > 0 {
				loop = perSecond(c.loop.rate)
			}
			t.add(r.name, perSecond(c.ours.rate), peer, ratio, loop, c.ours.cpu.String(), cpu)
		}
		if err := t.print(e.out); err != nil || *svg == "" {
			return err
		}
		return os.WriteFile(*svg, []byte(chart(results)), 0o644)
	}
}

// chart draws throughput, from zero, against the logarithm of the groups.
func chart(results []comparison) string {
	const left, right, top, bottom = 70.0, 680.0, 70.0, 340.0
	highest := 1.0
	for _, c := range results {
		highest = max(highest, c.ours.rate, c.peer.rate)
	}
	step := math.Pow(10, math.Floor(math.Log10(highest)))
	if highest/step < 3 {
		step /= 2
	}
	steps := math.Ceil(highest / step)
	decades := max(math.Log10(float64(results[len(results)-1].load.groups)), 1)
	x := func(groups int) float64 { return left + 30 + (right-left-60)*math.Log10(float64(groups))/decades }
	y := func(rate float64) float64 { return bottom - (bottom-top)*rate/(steps*step) }

	var b strings.Builder
	text := func(x, y float64, anchor, colour, s string) {
		fmt.Fprintf(&b, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=%q fill=%q>%s</text>\n", x, y, anchor, colour, s)
	}
	b.WriteString(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 710 395" font-family="sans-serif" font-size="13">` + "\n")
	b.WriteString(`<rect width="710" height="395" fill="white"/>` + "\n")
	text(left, 24, "start", "#111", "Thousands of writes a second: 16 bytes, 8,192 in flight, three replicas, synced")
	text((left+right)/2, bottom+42, "middle", "#555", "busy groups")
	for i := range int(steps) + 1 {
		rate := float64(i) * step
		fmt.Fprintf(&b, "<path d=\"M%.0f %.1fH%.0f\" stroke=\"#e2e2e2\"/>\n", left, y(rate), right)
		text(left-8, y(rate)+4, "end", "#555", fmt.Sprintf("%g", rate/1e3))
	}
	for _, c := range results {
		text(x(c.load.groups), bottom+20, "middle", "#555", c.name)
	}
	series := func(legendX float64, name, colour string, rate func(comparison) float64) {
		var points []string
		for _, c := range results {
			if r := rate(c); r > 0 {
				points = append(points, fmt.Sprintf("%.1f,%.1f", x(c.load.groups), y(r)))
				fmt.Fprintf(&b, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"4\" fill=%q/>\n", x(c.load.groups), y(r), colour)
				text(x(c.load.groups)+6, y(r)-9, "start", colour, fmt.Sprintf("%.0f", r/1e3))
			}
		}
		if points != nil {
			fmt.Fprintf(&b, "<polyline points=%q fill=\"none\" stroke=%q stroke-width=\"2\"/>\n", strings.Join(points, " "), colour)
			text(legendX, 44, "start", colour, "● "+name)
		}
	}
	series(left, "raft-host, with TLS", "#0b62c4", func(c comparison) float64 { return c.ours.rate })
	series(left+160, "dragonboat, without", "#c2570c", func(c comparison) float64 { return c.peer.rate })
	return b.String() + "</svg>\n"
}
