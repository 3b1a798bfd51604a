package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// The large shard moves between two hosts that have processes of their own. The
// third is in this one, and writes to other shards that all three hold.
const (
	senderHost, receiverHost = 1, 2

	largeShard shard.ID = 1
)

type move struct {
	size             int64
	local            *storeHost
	others           *ours
	sender, receiver *child
}

func snapshotCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	size := positiveFlag(flags, "mib", 2048, "the shard's size, `N` MiB")
	quiet := flags.Duration("quiet", 5*time.Second, "how long to measure the other shards before the move, and again after it")
	return func(ctx context.Context, e *env) (err error) {
		if *size < 16 {
			return errors.New("--mib must be at least 16, to leave room between the faults")
		}
		p, err := newPlan(e, e.dir, hostCount)
		if err != nil {
			return err
		}
		m := move{size: int64(*size) << 20}
		var children [hostCount]*child
		for _, i := range []int{senderHost, receiverHost} {
			if children[i], err = startChild(ctx, childSpec{Role: storeRole, Plan: p, Index: i, Bytes: m.size}); err != nil {
				return err
			}
			defer children[i].kill()
			if _, err := children[i].report(); err != nil {
				return err
			}
		}
		m.sender, m.receiver = children[senderHost], children[receiverHost]
		counts := make(tallies, 1)
		if m.local, err = openStoreHost(childSpec{Plan: p, Bytes: m.size}, &counts[0]); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, m.local.close()) }()
		m.others = &ours{tallies: counts, ctx: ctx, hosts: []*host.Host{m.local.cluster.Host()}, base: cluster.DirectoryID}

		e.progress("storing %s", mebibytes(m.size))
		if err := m.fill(ctx); err != nil {
			return err
		}
		e.progress("moving it")
		return errors.Join(m.measure(ctx, e, *quiet), e.profileMemory())
	}
}

func (m *move) to(ctx context.Context, i int) error {
	// A move at a tenth of the default rate is a failure, and must not hang.
	ctx, cancel := context.WithTimeout(ctx, patience+time.Duration(m.size/(5<<20))*time.Second)
	defer cancel()
	if err := m.local.cluster.Ready(ctx); err != nil {
		return err
	}
	return m.local.cluster.Move(ctx, shard.Change{Voters: m.local.cluster.Host().Founders()[i : i+1]}, largeShard)
}

func (m *move) fill(ctx context.Context) error {
	if err := m.to(ctx, senderHost); err != nil {
		return err
	}
	if err := m.others.create(ctx, busyGroups); err != nil {
		return err
	}
	_, err := m.sender.ask(orderFill)
	return err
}

func (m *move) tellBoth(o order) (sender, receiver childReport, _ error) {
	sender, senderErr := m.sender.ask(o)
	receiver, receiverErr := m.receiver.ask(o)
	return sender, receiver, errors.Join(senderErr, receiverErr)
}

// moveFigures has the other shards' writes before, during and after the move.
type moveFigures struct {
	before, during, after sample
	sender, receiver      childReport
	elapsed               time.Duration
}

func (m *move) sample(ctx context.Context, g *generator, quiet time.Duration) (f moveFigures, err error) {
	// The store's last flushes must not count as quiet.
	if _, _, err := m.tellBoth(orderWatch); errors.Join(err, pause(ctx, quiet/2)) != nil {
		return f, errors.Join(err, ctx.Err())
	}
	if f.before, err = g.measure(g.lasting(ctx, quiet, 5)); err != nil {
		return f, err
	}
	if _, _, err := m.tellBoth(orderWatch); err != nil {
		return f, err
	}
	if _, err := m.sender.ask(orderSabotage); err != nil {
		return f, err
	}
	began := time.Now()
	if f.during, err = g.measure(func() error { return m.to(ctx, receiverHost) }); err != nil {
		return f, err
	}
	f.elapsed = time.Since(began)
	if f.sender, f.receiver, err = m.tellBoth(orderReport); err != nil {
		return f, err
	}
	if !f.sender.Corrupted || !f.sender.Cut {
		return f, fmt.Errorf("the move ended before both faults, with %d bytes on the bulk lane", f.sender.BulkBytes)
	}
	// Nor must the deletion of the old replica.
	if err := pause(ctx, quiet/2); err != nil {
		return f, err
	}
	f.after, err = g.measure(g.lasting(ctx, quiet, 5))
	return f, err
}

func (m *move) measure(ctx context.Context, e *env, quiet time.Duration) error {
	if err := m.others.findLeaders(ctx); err != nil {
		return err
	}
	termsBefore, err := m.others.terms(ctx)
	if err != nil {
		return err
	}
	g := blocking(busyGroups, 4).start(m.others.client)
	f, err := m.sample(ctx, g, quiet)
	writes := g.stop()
	if err != nil {
		return err
	}
	termsAfter, err := m.others.terms(ctx)
	if err := errors.Join(err, verify(ctx, m.others, writes)); err != nil {
		return err
	}
	e.progress("reading it back")
	if _, err := m.receiver.ask(orderCheck); err != nil {
		return err
	}

	t := table{{"other shards, 4 clients", "writes", "p50", "p99"}}
	for i, s := range []sample{f.before, f.during, f.after} {
		t.add([]string{"before", "during", "after"}[i], perSecond(s.rate), millis(s.p50), millis(s.p99))
	}
	card := newScorecard()
	card.note("time to move "+mebibytes(m.size), seconds(f.elapsed))
	for i, r := range []childReport{f.sender, f.receiver} {
		side := []string{"sender", "receiver"}[i]
		card.check("extra heap, "+side, mebibytes(r.HeapRise), "< 64 MiB", r.HeapRise < 64<<20)
		card.note("extra resident memory, "+side, mebibytes(r.ResidentRise))
	}
	again := float64(f.sender.BulkBytes-m.size) / float64(m.size)
	card.check("sent beyond its size, with a bit flipped at 50% and a cut at 90%", percent(again), "< 15%", again < 0.15)
	card.atMost("other shards' p99, against the mean of before and after", 2*f.during.p99.Seconds()/(f.before.p99+f.after.p99).Seconds(), 2)
	card.zero("other shards' elections", termsAfter-termsBefore)
	card.zero("other shards' failed writes", writes.failed)
	card.note("values read back intact from the new host", fmt.Sprint("all ", m.size/valueBytes))
	return card.printAfter(e.out, t)
}
