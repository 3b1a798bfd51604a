package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"syscall"
	"time"

	"github.com/rafthost/raft-host/shard"
)

// victim is the host that dies. It has a process of its own, which is stopped by
// a signal: unlike a killed one, it leaves its peers no closed socket to learn from.
const victim = hostCount - 1

// A recovery is timed from the victim's death.
type recovery struct {
	// orphans counts the groups that the victim led.
	orphans    int
	asked, all time.Duration
}

func failoverCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	few := positiveFlag(flags, "groups", 1000, "`N` groups, which are all written to, beside dragonboat")
	many := flags.Int("many", 100000, "`N` groups, of which one is asked for; 0 skips this")
	return func(ctx context.Context, e *env) error {
		card := newScorecard()
		label := func(who string, groups int, r recovery) string {
			return fmt.Sprintf("%s, %d groups, %d led by the dead host: ", who, groups, r.orphans)
		}
		ours, err := e.failOurs(ctx, *few, recoverByWrites)
		if err != nil {
			return err
		}
		card.within(label(raftHost.name, *few, ours)+"all take a write", ours.all, 2*time.Second)
		if !e.oursOnly {
			peer, err := e.failDragons(ctx, *few)
			if err != nil {
				return fmt.Errorf("dragonboat: %w", err)
			}
			card.check(label("dragonboat", *few, peer)+"all take a write", seconds(peer.all), "after ours", peer.all > ours.all)
		}
		if *many > 0 {
			r, err := e.failOurs(ctx, *many, recoverUnasked)
			if err != nil {
				return err
			}
			card.within(label(raftHost.name, *many, r)+"the one asked for takes a write", r.asked, 3*time.Second)
			card.within(label(raftHost.name, *many, r)+"all have leaders, unasked", r.all, 30*time.Second)
		}
		return card.print(e.out)
	}
}

// withVictim runs fn with a plan whose last host has been started apart.
func (e *env) withVictim(ctx context.Context, r role, groups int, fn func(plan, *child) error) error {
	e.progress("%s hosts with %d groups", r, groups)
	return e.fresh(func(dir string) error {
		p, err := newPlan(e, dir, hostCount)
		if err != nil {
			return err
		}
		v, err := startChild(ctx, childSpec{Role: r, Plan: p, Index: victim, Groups: groups})
		if err != nil {
			return err
		}
		defer v.kill()
		return fn(p, v)
	})
}

// A death is the victim's, as the survivors' clients find it.
type death struct {
	at      time.Time
	host    shard.HostID
	orphans []int
}

var errNoOrphans = errors.New("the host that was to die led no group")

func (e *env) failOurs(ctx context.Context, groups int, await func(context.Context, *ours, death, *recovery) (outcomes, error)) (r recovery, err error) {
	err = e.withVictim(ctx, counterRole, groups, func(p plan, v *child) (err error) {
		c, err := openOurs(ctx, p, victim, nil)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.close()) }()
		if err := c.create(ctx, groups); err != nil {
			return err
		}
		writes, err := writeAll(ctx, c, groups)
		if err != nil {
			return err
		}
		if err := c.findLeaders(ctx); err != nil {
			return err
		}
		d := death{host: c.hosts[0].Founders()[victim]}
		err = c.awaitAll(ctx, "sleep", func(group int, s shard.Status) bool {
			if group == 0 {
				d.orphans = nil
			}
			if s.Leader == d.host {
				d.orphans = append(d.orphans, group)
			}
			return s.Asleep
		})
		if r.orphans = len(d.orphans); err == nil && r.orphans == 0 {
			err = errNoOrphans
		}
		if err := errors.Join(err, v.Process.Signal(syscall.SIGSTOP)); err != nil {
			return err
		}
		d.at = time.Now()
		o, err := await(ctx, c, d, &r)
		if err != nil {
			return err
		}
		writes.add(o)
		return errors.Join(verify(ctx, c, writes), e.profileMemory())
	})
	return r, err
}

func recoverByWrites(ctx context.Context, c *ours, d death, r *recovery) (outcomes, error) {
	o, err := writeAll(ctx, c, len(c.leaders))
	r.all = time.Since(d.at)
	return o, err
}

func recoverUnasked(ctx context.Context, c *ours, d death, r *recovery) (outcomes, error) {
	// The last group is the one that would otherwise wait longest.
	asked := c.hosts[0].Shard(c.shardOf(d.orphans[len(d.orphans)-1]))
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if _, err := asked.Write(limited, payload(16)); err != nil {
		return outcomes{}, err
	}
	r.asked = time.Since(d.at)
	err := c.awaitAll(ctx, "a new leader", func(_ int, s shard.Status) bool { return s.Leader != 0 && s.Leader != d.host })
	if r.all = time.Since(d.at); err != nil {
		return outcomes{}, err
	}
	o, err := writeAll(ctx, c, len(c.leaders))
	o.succeeded++
	return o, err
}

// failDragons leaves dragonboat's groups awake, since quiesced ones do not fail over on a write.
func (e *env) failDragons(ctx context.Context, groups int) (r recovery, err error) {
	err = e.withVictim(ctx, dragonboatRole, groups, func(p plan, v *child) (err error) {
		c, err := openDragons(ctx, p, victim, groups, dragonTuning{Failover: true})
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.close()) }()
		if _, err := v.report(); err != nil {
			return err
		}
		// Its elections fall where they may, so the victim is given the share that ours has.
		err = until(ctx, 500*time.Millisecond, func() (misplaced error) {
			for group := range groups {
				want := (group + victim) % hostCount
				if leader, err := c.leader(group); err != nil || leader != want {
					misplaced = errors.Join(errors.New("leaders are not spread"), c.hosts[0].RequestLeaderTransfer(uint64(group+1), uint64(want+1)))
				}
			}
			return misplaced
		})
		if err != nil {
			return err
		}
		writes, err := writeAll(ctx, c, groups)
		if err != nil {
			return err
		}
		for group := range groups {
			if leader, _ := c.leader(group); leader == victim {
				r.orphans++
			}
		}
		if err := v.Process.Signal(syscall.SIGSTOP); err != nil {
			return err
		}
		died := time.Now()
		c.timeout = time.Second
		o, err := writeAll(ctx, waryDragons{c}, groups)
		if r.all = time.Since(died); err != nil {
			return err
		}
		writes.add(o)
		return verify(ctx, c, writes)
	})
	return r, err
}

// waryDragons knows which host is dead, and holds a write back until its group has
// another leader. Dragonboat would lose one sent earlier, and wait out its timeout.
type waryDragons struct{ *dragons }

func (w waryDragons) client(slots int, reads bool) client {
	return waryClient{w.dragons.client(slots, reads), w.dragons}
}

type waryClient struct {
	client
	dragons *dragons
}

func (w waryClient) submit(slot, group int, payload []byte) error {
	leader, err := w.dragons.leader(group)
	if err != nil || leader == victim {
		return errRefused
	}
	w.dragons.leaders[group] = w.dragons.hosts[leader]
	return w.client.submit(slot, group, payload)
}
