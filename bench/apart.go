package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/testing/harness/netns"
	"github.com/rafthost/raft-host/transport/identity"
)

// A machine is where one host of the apart benchmark runs.
type machine struct {
	ip string
	// command runs this program there.
	command []string
	// within, unless nil, is the network namespace in which to run the command.
	within *netns.Machine
}

// machines is a flag that is given once for each.
type machines []machine

func (*machines) String() string { return "" }

func (ms *machines) Set(text string) error {
	ip, command, _ := strings.Cut(text, "=")
	if net.ParseIP(ip) == nil || strings.TrimSpace(command) == "" {
		return errors.New("it must be an IP address, an equals sign, and a command")
	}
	*ms = append(*ms, machine{ip: ip, command: strings.Fields(command)})
	return nil
}

type apartBench struct {
	*env
	machines machines
	dir      string
	port     int
	duration time.Duration
}

func apartCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	var b apartBench
	flags.Var(&b.machines, "machine", "run a host at `IP=COMMAND`, such as '10.0.0.1=ssh m1 ./bench'; give three, or none for network namespaces")
	flags.StringVar(&b.dir, "machine-dir", ".", "keep each machine's data under `DIR` there")
	flags.DurationVar(&b.duration, "duration", 3*time.Second, "how long each load is measured")
	port := positiveFlag(flags, "port", 7600, "the `PORT` on which each host listens for its peers")
	only := flags.String("only", "", "run only the rows of compare with these `NAMES`, separated by commas")
	return func(ctx context.Context, e *env) error {
		chosen, err := chooseRows(rows(e.transport), *only)
		if b.env, b.port = e, *port; err != nil || e.profiled {
			return cmp.Or(err, errNoProfile)
		}
		if len(b.machines) == 0 {
			network, err := b.useNamespaces()
			if err != nil {
				return err
			}
			defer network.Close()
		}
		if len(b.machines) != hostCount {
			return fmt.Errorf("give --machine %d times, not %d", hostCount, len(b.machines))
		}
		return b.compare(ctx, chosen)
	}
}

func (b *apartBench) useNamespaces() (*netns.Network, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	network, err := netns.New(hostCount)
	if err != nil {
		return nil, err
	}
	for _, m := range network.Machines {
		b.machines = append(b.machines, machine{m.IP, []string{self}, m})
	}
	b.dir = b.env.dir
	return network, nil
}

func (b *apartBench) compare(ctx context.Context, chosen []row) error {
	t := table{{"name", "ours", "dragonboat", "ratio", "our p99", "its p99"}}
	for _, r := range chosen {
		b.progress("%s", r.name)
		c := comparison{row: r}
		var err error
		if c.ours, err = b.trial(ctx, r, false); err != nil {
			return fmt.Errorf("%s: %w", r.name, err)
		}
		if b.oursOnly {
			t.add(r.name, r.format(c.ours), none, none, millis(c.ours.p99), none)
			continue
		}
		if c.peer, err = b.trial(ctx, r, true); err != nil {
			return fmt.Errorf("%s, dragonboat: %w", r.name, err)
		}
		t.add(r.name, r.format(c.ours), r.format(c.peer), times(c.ratio()), millis(c.ours.p99), millis(c.peer.p99))
	}
	return t.print(b.out)
}

// trial starts a system afresh. Each host then puts its part of the load on the groups that it leads.
func (b *apartBench) trial(ctx context.Context, r row, dragonboat bool) (all sample, err error) {
	spec := childSpec{Role: memberRole, Groups: r.load.groups, Row: r.name, Duration: b.duration, Dragonboat: dragonboat}
	spec.Plan = plan{Dir: b.dir, Transport: b.transport, Key: identity.GenerateKey()}
	for _, m := range b.machines {
		spec.Plan.Addrs = append(spec.Plan.Addrs, net.JoinHostPort(m.ip, strconv.Itoa(b.port)))
	}
	var hosts remoteHosts
	defer func() { err = errors.Join(err, hosts.close()) }()
	for i, m := range b.machines {
		spec.Index = i
		start := func() error {
			c, err := startChildWith(ctx, spec, m.command)
			if err == nil {
				hosts.children = append(hosts.children, c)
			}
			return err
		}
		if m.within != nil {
			err = m.within.Do(start)
		} else {
			err = start()
		}
		if err != nil {
			return all, err
		}
	}
	for _, c := range hosts.children {
		if _, err := c.report(); err != nil {
			return all, err
		}
	}
	reports, err := hosts.askAll(orderLoad)
	if err != nil {
		return all, err
	}
	var writes outcomes
	for _, r := range reports {
		all.rate, all.p50, all.p99 = all.rate+r.Rate, max(all.p50, r.P50), max(all.p99, r.P99)
		writes.add(outcomes{succeeded: r.Succeeded, failed: r.Failed})
	}
	return all, verify(ctx, &hosts, writes)
}

// remoteHosts is a system whose hosts have their own clients.
type remoteHosts struct {
	system
	children []*child
}

func (h *remoteHosts) askAll(o order) ([]childReport, error) {
	reports := make([]childReport, len(h.children))
	var g errgroup.Group
	for i, c := range h.children {
		g.Go(func() (err error) {
			reports[i], err = c.ask(o)
			return err
		})
	}
	return reports, g.Wait()
}

func (h *remoteHosts) applied() (totals []uint64) {
	reports, _ := h.askAll(orderCount) // A host that has failed counts as having applied nothing.
	for _, r := range reports {
		totals = append(totals, r.Applied)
	}
	return totals
}

// close lets each host delete its data.
func (h *remoteHosts) close() (err error) {
	for _, c := range h.children {
		err = errors.Join(err, c.in.Close())
	}
	for _, c := range h.children {
		err = errors.Join(err, c.Wait())
	}
	return err
}
