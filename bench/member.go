package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// The orders that a host of the apart benchmark takes.
const (
	orderLoad  order = "load"
	orderCount order = "count"
)

// A member is one host of a cluster whose others are on other machines.
type member struct {
	system
	// led are the groups that it leads.
	led []int
}

// serveMember runs until its orders end, and then deletes its data.
func serveMember(ctx context.Context, spec childSpec, orders *json.Decoder, reports *json.Encoder) (err error) {
	if spec.Plan.Dir, err = makeDataDir(spec.Plan.Dir); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(spec.Plan.Dir)) }()
	var m member
	if spec.Dragonboat {
		err = m.openDragonboat(ctx, spec)
	} else {
		err = m.openOurs(ctx, spec)
	}
	if m.system != nil {
		defer func() { err = errors.Join(err, m.close()) }()
	}
	for report := (childReport{}); err == nil; {
		var o order
		switch err = errors.Join(reports.Encode(report), orders.Decode(&o)); {
		case errors.Is(err, io.EOF):
			return nil
		case o == orderLoad:
			report, err = m.runLoad(ctx, spec)
		default:
			report = childReport{Applied: m.applied()[0]}
		}
	}
	return err
}

func (m *member) openOurs(ctx context.Context, spec childSpec) error {
	c := &ours{tallies: make(tallies, 1), ctx: ctx}
	h, err := spec.Plan.openHost(spec.Index, &c.tallies[0], nil)
	if err != nil {
		return err
	}
	m.system, c.hosts = c, []*host.Host{h}
	starting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := h.Ready(starting); err != nil {
		return err
	}
	if err := errors.Join(c.create(ctx, spec.Groups), c.findLeaders(ctx)); err != nil {
		return err
	}
	// A lone group has an even spread of leaders from the start, and may yet be handed over.
	if err := pause(ctx, 3*time.Second); err != nil {
		return err
	}
	return c.awaitAll(ctx, "a leader", func(group int, s shard.Status) bool {
		if s.Leader == h.ID() && !slices.Contains(m.led, group) {
			m.led = append(m.led, group)
		}
		return s.Leader != 0
	})
}

func (m *member) openDragonboat(ctx context.Context, spec childSpec) error {
	c := &dragons{tallies: make(tallies, 1), timeout: 10 * time.Second}
	h, err := spec.Plan.openDragon(ctx, spec.Index, spec.Groups, &c.tallies[0], dragonTuning{Tan: spec.Groups == 1})
	if err != nil {
		return err
	}
	m.system, c.hosts = c, append(c.hosts, h)
	for group := 0; group < spec.Groups && err == nil; group++ {
		c.leaders, c.sessions = append(c.leaders, h), append(c.sessions, h.GetNoOPSession(uint64(group+1)))
		err = until(ctx, 10*time.Millisecond, func() error {
			leader, err := c.leader(group)
			if err == nil && leader == spec.Index {
				m.led = append(m.led, group)
			}
			return err
		})
	}
	return err
}

// runLoad runs as much of a row's load as this host's groups stand for.
func (m *member) runLoad(ctx context.Context, spec childSpec) (childReport, error) {
	chosen, err := chooseRows(rows(spec.Plan.Transport), spec.Row)
	if err != nil || len(m.led) == 0 {
		return childReport{}, err
	}
	l := chosen[0].load
	l.clients, l.groups = (l.clients*len(m.led)+l.groups-1)/l.groups, len(m.led)
	writes, err := writeAll(ctx, m, l.groups)
	if err != nil {
		return childReport{}, err
	}
	s, o, err := sampleLoad(ctx, l, m.client, spec.Duration)
	if errors.Is(o.failure, errStale) {
		err = o.failure
	} else if !l.reads {
		writes.add(o)
	}
	return childReport{Rate: s.rate, P50: s.p50, P99: s.p99, Succeeded: writes.succeeded, Failed: writes.failed}, err
}

// client numbers only the groups that the member leads.
func (m *member) client(slots int, reads bool) client {
	return memberClient{m.system.client(slots, reads), m.led}
}

type memberClient struct {
	client
	led []int
}

func (c memberClient) submit(slot, group int, payload []byte) error {
	return c.client.submit(slot, c.led[group], payload)
}
