package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	kvload "github.com/rafthost/raft-host/internal/daemon/load"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
	"github.com/rafthost/raft-host/transport/identity"
)

func transportsCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	d := flags.Duration("duration", 4*time.Second, "how long to measure each load")
	loss := positiveFlag(flags, "loss", 2, "lose this `PERCENT` of the packets between hosts")
	clients := sizes{1, 256}
	flags.Var(&clients, "clients", "`LIST` of numbers of writes in flight")
	binary := flags.String("binary", "", binaryUsage)
	return func(ctx context.Context, e *env) error {
		if e.profiled {
			return errNoProfile
		}
		if *loss >= 100 {
			return fmt.Errorf("--loss must be under 100, not %d", *loss)
		}
		network, err := netns.New(hostCount)
		if err != nil {
			return err
		}
		defer network.Close()
		program, err := e.daemon(ctx, *binary)
		if err != nil {
			return err
		}
		long := netns.LongLink
		rows, card := table{{"transport", "round trip", "packets lost", "in flight", "writes a second", "p50", "p99"}}, newScorecard()
		for _, kind := range []string{"quic", "tcp"} {
			if err := e.fresh(func(dir string) error {
				c := &bridgedCluster{network: network, program: program, dir: dir, transport: kind}
				defer c.close()
				if err := c.found(ctx); err != nil {
					return err
				}
				for _, p := range []path{{}, {lossPercent: *loss}, {rtt: long.RTT}, {long.RTT, int(100 * long.Loss)}} {
					for _, n := range clients {
						e.progress("%s, %v, %d%% loss, %d in flight", kind, p.rtt, p.lossPercent, n)
						r, lost, err := c.measure(ctx, p, n, *d)
						if err != nil {
							return err
						}
						rows.add(kind, p.rtt.String(), percent(lost), fmt.Sprint(n), fmt.Sprintf("%.0f", r.PerSecond),
							fmt.Sprintf("%.2f ms", r.P50Millis), fmt.Sprintf("%.2f ms", r.P99Millis))
					}
				}
				took, err := c.restart(ctx)
				card.within(kind+": from a killed host's start until its peers hear it", took, time.Second)
				return err
			}); err != nil {
				return err
			}
		}
		return card.printAfter(e.out, rows)
	}
}

// A path is what is added to the way between hosts.
type path struct {
	rtt         time.Duration
	lossPercent int
}

func (p path) apply(network *netns.Network) error {
	return errors.Join(network.SetLink(netns.Link{RTT: p.rtt}), network.Lose(p.lossPercent))
}

// A bridgedCluster is a "raft-host serve" process on each machine of a network.
type bridgedCluster struct {
	network                 *netns.Network
	program, dir, transport string
	hosts                   []*process
}

func (c *bridgedCluster) keyFile() string { return filepath.Join(c.dir, "cluster.key") }

func (c *bridgedCluster) found(ctx context.Context) error {
	if err := identity.CreateKeyFile(c.keyFile()); err != nil {
		return err
	}
	for i := range c.network.Machines {
		if err := c.start(ctx, i); err != nil {
			return err
		}
	}
	for _, h := range c.hosts {
		if err := h.awaitOutput(ctx, "msg=ready"); err != nil {
			return err
		}
	}
	_, _, err := c.measure(ctx, path{}, 64, time.Second) // to warm up
	return err
}

func (c *bridgedCluster) start(ctx context.Context, i int) error {
	var founders []string
	for i, m := range c.network.Machines {
		founders = append(founders, fmt.Sprintf("host%d=%s:7600", i, m.IP))
	}
	m, name := c.network.Machines[i], fmt.Sprint("host", i)
	return m.Do(func() error {
		p, err := spawn(ctx, filepath.Join(c.dir, name+".log"), c.program, "serve", "--name", name, "--dir", filepath.Join(c.dir, name),
			"--key-file", c.keyFile(), "--transport", c.transport, "--bootstrap", strings.Join(founders, ","),
			"--listen", m.IP+":7600", "--api", m.IP+":7400", "--insecure")
		if err == nil {
			c.hosts = append(c.hosts, p)
		}
		return err
	})
}

// measure runs "raft-host bench" on the hub, and also returns the share of the
// packets between hosts that was dropped meanwhile.
func (c *bridgedCluster) measure(ctx context.Context, p path, clients int, d time.Duration) (r kvload.Report, lost float64, _ error) {
	if err := p.apply(c.network); err != nil {
		return r, 0, err
	}
	out, err := c.command(ctx, "bench", "--json", "--clients", fmt.Sprint(clients), "--duration", d.String())
	if err != nil {
		return r, 0, err
	}
	var dropped, all int
	for _, m := range c.network.Machines {
		counts, err := m.Counts()
		if err != nil {
			return r, 0, err
		}
		dropped, all = dropped+counts.Dropped, all+counts.Dropped+counts.Passed
	}
	err = json.Unmarshal([]byte(out), &r)
	return r, float64(dropped) / float64(all), err
}

// restart kills the last host and starts it again, on a clean network. It returns
// the time until the others have heard from the new process.
func (c *bridgedCluster) restart(ctx context.Context) (time.Duration, error) {
	if err := (path{}).apply(c.network); err != nil {
		return 0, err
	}
	last := len(c.hosts) - 1
	c.hosts[last].kill()
	c.hosts = c.hosts[:last]
	began := time.Now()
	if err := c.start(ctx, last); err != nil {
		return 0, err
	}
	for _, h := range c.hosts[:last] {
		if err := h.awaitOutput(ctx, "epoch=2"); err != nil {
			return 0, err
		}
	}
	return time.Since(began), nil
}

func (c *bridgedCluster) close() {
	for _, h := range c.hosts {
		h.kill()
	}
}
