package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
	"github.com/rafthost/raft-host/transport/tcp"
)

var raftHost = contender{"raft-host", func(ctx context.Context, e *env, dir string, groups int) (system, error) {
	return startOurs(ctx, e, dir, groups)
}}

// startOurs returns three hosts whose groups all have leaders.
func startOurs(ctx context.Context, e *env, dir string, groups int) (*ours, error) {
	p, err := newPlan(e, dir, hostCount)
	if err != nil {
		return nil, err
	}
	c, err := openOurs(ctx, p, hostCount, nil)
	if err != nil {
		return nil, err
	}
	if err = c.create(ctx, groups); err == nil {
		err = c.findLeaders(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

// A plan is all that the hosts of one cluster need to start, in any process.
type plan struct {
	Dir, Transport string
	Key            []byte
	Addrs          []string
	tune           func(*host.Config)
}

func newPlan(e *env, dir string, hosts int) (plan, error) {
	addrs, err := freeAddrs(hosts)
	return plan{Dir: dir, Transport: e.transport, Key: identity.GenerateKey(), Addrs: addrs, tune: e.tune}, err
}

func hostName(i int) string { return string(rune('a' + i)) }

func (p plan) hostDir(i int) string { return filepath.Join(p.Dir, hostName(i)) }

var errorLog = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))

func (p plan) listen(i int) (transport.Transport, error) {
	id, err := identity.FromKey(p.Key)
	if err != nil {
		return nil, err
	}
	switch p.Transport {
	case "quic":
		return quic.Config{Logger: errorLog}.Listen(p.Addrs[i], id)
	case "tcp":
		return tcp.Config{Logger: errorLog}.Listen(p.Addrs[i], id)
	}
	return nil, fmt.Errorf("the transport is %q, and must be quic or tcp", p.Transport)
}

const counterKind = "counter"

// config returns the default settings of a host. Its traffic goes through tap, unless that is nil.
func (p plan) config(i int, t *tally, tap tap) (host.Config, error) {
	tr, err := p.listen(i)
	if err != nil {
		return host.Config{}, err
	}
	if tap != nil {
		tr = tappedTransport{tr, tap}
	}
	config := host.Config{
		Name: hostName(i), Dir: p.hostDir(i), Transport: tr, Founders: map[string]string{}, Logger: errorLog,
		Machines: map[string]shard.Factory{
			counterKind: func(shard.Info) (shard.StateMachine, error) { return counter{t.add()}, nil },
		},
	}
	for i, addr := range p.Addrs {
		config.Founders[hostName(i)] = addr
	}
	if p.tune != nil {
		p.tune(&config)
	}
	return config, nil
}

func (p plan) openHost(i int, t *tally, tap tap) (*host.Host, error) {
	config, err := p.config(i, t, tap)
	if err != nil {
		return nil, err
	}
	return host.Open(config)
}

// ours is the hosts of a raft-host cluster that are in this process.
type ours struct {
	tallies
	ctx   context.Context
	hosts []*host.Host
	// base is the ID below that of the first group.
	base shard.ID
	// leaders has the host that led each group when last looked up.
	leaders []*host.Host
}

// openOurs starts the first hosts of a plan, all at once.
func openOurs(ctx context.Context, p plan, hosts int, tap tap) (*ours, error) {
	c := &ours{tallies: make(tallies, hosts), ctx: ctx, hosts: make([]*host.Host, hosts)}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	g, ctx := errgroup.WithContext(ctx)
	for i := range c.hosts {
		g.Go(func() (err error) {
			if c.hosts[i], err = p.openHost(i, &c.tallies[i], tap); err != nil {
				return err
			}
			return c.hosts[i].Ready(ctx)
		})
	}
	if err := g.Wait(); err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

func (c *ours) shardOf(group int) shard.ID { return c.base + 1 + shard.ID(group) }

// create makes groups on the founders.
func (c *ours) create(ctx context.Context, groups int) error {
	specs, voters := make([]host.Spec, groups), c.hosts[0].Founders()
	for i := range specs {
		specs[i] = host.Spec{ID: c.shardOf(i), Kind: counterKind, Voters: voters}
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := c.hosts[0].Create(ctx, specs...); err != nil {
		return err
	}
	c.spread(groups)
	return nil
}

// spread has clients send each group to some host, until findLeaders knows better.
func (c *ours) spread(groups int) {
	c.leaders = make([]*host.Host, groups)
	for i := range c.leaders {
		c.leaders[i] = c.hosts[i%len(c.hosts)]
	}
}

// findLeaders waits until the hosts have spread the leaders evenly, after which
// none should move. A group led from another process is reached through the first host.
func (c *ours) findLeaders(ctx context.Context) error {
	return until(ctx, c.pollInterval(), func() error {
		ids, led := make([]shard.HostID, len(c.leaders)), map[shard.HostID]int{}
		err := c.awaitAll(ctx, "a leader", func(group int, s shard.Status) bool {
			ids[group] = s.Leader
			return s.Leader != 0
		})
		if err != nil {
			return err
		}
		for group, id := range ids {
			// A hand-over is tried once a term, so among very many groups a few may stay where they are.
			if led[id]++; (led[id]-1-len(ids)/100_000*1000)*hostCount >= len(ids) {
				return fmt.Errorf("one host leads over %d of %d groups", led[id]-1, len(ids))
			}
			c.leaders[group] = c.hosts[max(0, slices.IndexFunc(c.hosts, func(h *host.Host) bool { return h.ID() == id }))]
		}
		return nil
	})
}

// pollInterval grows with the groups, so that listing them stays a small part of a wait.
func (c *ours) pollInterval() time.Duration {
	return 10*time.Millisecond + time.Duration(len(c.leaders))*5*time.Microsecond
}

func (c *ours) awaitSleep(ctx context.Context) error {
	return c.awaitAll(ctx, "sleep", func(_ int, s shard.Status) bool { return s.Asleep })
}

// terms returns the sum of the groups' terms, which every election raises.
func (c *ours) terms(ctx context.Context) (sum uint64, err error) {
	terms := make([]uint64, len(c.leaders))
	err = c.awaitAll(ctx, "a leader", func(group int, s shard.Status) bool {
		terms[group] = s.Term
		return s.Leader != 0
	})
	for _, term := range terms {
		sum += term
	}
	return sum, err
}

// awaitAll waits until the first host's replica of every group passes a check.
func (c *ours) awaitAll(ctx context.Context, what string, check func(group int, s shard.Status) bool) error {
	return until(ctx, c.pollInterval(), func() error {
		replicas, err := c.hosts[0].Replicas(ctx)
		if err != nil {
			return err
		}
		missing := len(c.leaders)
		for _, s := range replicas {
			if group := s.ID - c.shardOf(0); group < shard.ID(len(c.leaders)) && check(int(group), s) {
				missing--
			}
		}
		if missing > 0 {
			return fmt.Errorf("%d groups still wait for %s", missing, what)
		}
		return nil
	})
}

func (c *ours) close() (err error) {
	for _, h := range c.hosts {
		if h != nil {
			err = errors.Join(err, h.Err(), h.Close())
		}
	}
	return err
}

func (c *ours) client(slots int, reads bool) client {
	// Clients that shared a context would contend for the lock of its channel.
	ctx, cancel := context.WithCancel(c.ctx)
	return &ourClient{ours: c, ctx: ctx, cancel: cancel, reads: reads, pending: make([]*host.Pending, slots)}
}

type ourClient struct {
	ours    *ours
	ctx     context.Context
	cancel  context.CancelFunc
	reads   bool
	pending []*host.Pending
}

func (c *ourClient) submit(slot, group int, payload []byte) error {
	s := c.ours.leaders[group].Shard(c.ours.shardOf(group))
	if c.reads {
		c.pending[slot] = s.SubmitRead(c.ctx, nil)
	} else {
		c.pending[slot] = s.Submit(c.ctx, payload)
	}
	return nil
}

func (c *ourClient) wait(slot int) error {
	result, err := c.pending[slot].Wait()
	switch {
	case err == nil && c.reads && binary.BigEndian.Uint64(result) == 0:
		return errStale
	case err != nil && errors.Is(err, shard.ErrBusy) && !errors.Is(err, shard.ErrOutcomeUnknown):
		return errRefused
	}
	return err
}
