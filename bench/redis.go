package main

import (
	"context"
	"encoding/csv"
	"errors"
	"flag"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

// A redisTarget is one way to run redis-benchmark, and the rates that it gave.
type redisTarget struct {
	name, addr string
	flags      []string
	runs       []redisRates
}

type redisRates struct{ set, get float64 }

func (t *redisTarget) median() redisRates {
	return redisRates{
		medianOf(t.runs, func(r redisRates) float64 { return r.set }),
		medianOf(t.runs, func(r redisRates) float64 { return r.get }),
	}
}

func redisCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	tools := flags.String("tools", "redis", "run `NAME`-server and NAME-benchmark")
	requests := positiveFlag(flags, "requests", 500_000, "send `N` SETs, then as many GETs, in each run")
	depth := positiveFlag(flags, "depth", 16, "pipeline `N` commands")
	clients := positiveFlag(flags, "clients", 50, "open `N` connections")
	keys := positiveFlag(flags, "keys", 100_000, "choose among `N` keys")
	size := positiveFlag(flags, "size", 3, "set values of `N` bytes")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs")
	binary := flags.String("binary", "", binaryUsage)
	return func(ctx context.Context, e *env) error {
		if e.profiled {
			return errNoProfile
		}
		benchmark, err := exec.LookPath(*tools + "-benchmark")
		if err != nil {
			return fmt.Errorf("install Redis or Valkey: %w", err)
		}
		var servers store
		defer servers.stop()
		targets, err := servers.startRedisTargets(ctx, e, *binary, *tools+"-server")
		if err != nil {
			return err
		}
		load := strings.Fields(fmt.Sprintf("-t set,get --csv -n %d -P %d -c %d -r %d -d %d", *requests, *depth, *clients, *keys, *size))
		for range *runs {
			for _, t := range targets {
				rates, err := t.measure(ctx, benchmark, load)
				if err != nil {
					return fmt.Errorf("%s: %w", t.name, err)
				}
				t.runs = append(t.runs, rates)
				e.progress("%s: SET %s, GET %s", t.name, perSecond(rates.set), perSecond(rates.get))
			}
		}
		return redisTable(targets, e.oursOnly).print(e.out)
	}
}

// startRedisTargets returns the peer last, unless it is skipped.
func (s *store) startRedisTargets(ctx context.Context, e *env, binary, server string) ([]*redisTarget, error) {
	program, err := e.daemon(ctx, binary)
	if err != nil {
		return nil, err
	}
	_, addrs, err := s.startHosts(ctx, e, program)
	if err != nil {
		return nil, err
	}
	targets := []*redisTarget{
		{name: "three hosts, through one", addr: addrs[0]},
		{name: "three hosts, --cluster", addr: addrs[0], flags: []string{"--cluster"}},
	}
	if e.oursOnly {
		return targets, nil
	}
	if addrs, err = freeAddrs(1); err != nil {
		return nil, err
	}
	machine, port, _ := net.SplitHostPort(addrs[0])
	err = s.spawn(ctx, filepath.Join(e.dir, "redis"), server,
		"--bind", machine, "--port", port, "--dir", e.dir, "--save", "", "--appendonly", "yes", "--appendfsync", "always")
	if err != nil {
		return nil, err
	}
	peer := &redisTarget{name: "one " + filepath.Base(server), addr: addrs[0]}
	return append(targets, peer), s.processes[len(s.processes)-1].awaitOutput(ctx, "Ready to accept")
}

// measure counts only successes, since the tool fails at the first error reply.
func (t *redisTarget) measure(ctx context.Context, benchmark string, load []string) (redisRates, error) {
	machine, port, _ := net.SplitHostPort(t.addr)
	p := prepare(ctx, benchmark, append(append([]string{"-h", machine, "-p", port}, t.flags...), load...)...)
	output, err := p.CombinedOutput()
	if err != nil {
		return redisRates{}, fmt.Errorf("%w\n%s", err, output)
	}
	set, setErr := rateIn(string(output), "SET")
	get, getErr := rateIn(string(output), "GET")
	return redisRates{set, get}, errors.Join(setErr, getErr)
}

func rateIn(output, test string) (float64, error) {
	for line := range strings.Lines(output) {
		if row, _ := csv.NewReader(strings.NewReader(line)).Read(); len(row) > 1 && row[0] == test {
			return strconv.ParseFloat(row[1], 64)
		}
	}
	return 0, fmt.Errorf("no rate of %s in:\n%s", test, output)
}

func redisTable(targets []*redisTarget, oursOnly bool) table {
	const goal = 0.4
	t := table{{"", "SET", "GET", "SET ratio", "target", ""}}
	peer := targets[len(targets)-1]
	for _, target := range targets {
		rates := target.median()
		row := []string{target.name, perSecond(rates.set), perSecond(rates.get)}
		if oursOnly || target == peer {
			t.add(append(row, none, none, "")...)
		} else {
			ratio := rates.set / peer.median().set
			t.add(append(row, times(ratio), ">= "+times(goal), verdict(ratio >= goal))...)
		}
	}
	return t
}
