package observe

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/shard"
)

// overviewAge is how long an overview is served again, which bounds what any
// number of viewers can cost.
const overviewAge = 500 * time.Millisecond

// A report is one host's part of an overview.
type report struct {
	Host     insight.Host
	Activity []host.Activity
	Slow     []insight.Request
}

func (g *Gatherer) report(ctx context.Context, _ bool) (r report, err error) {
	if r.Activity, err = g.host.Activity(ctx); err != nil {
		return r, err
	}
	r.Slow = g.telemetry.spans.slowest()
	r.Host, err = g.telemetry.window.read(ctx)
	return r, err
}

// Overview gathers the state of the cluster. It needs no quorum and wakes no
// shard. The result must not be changed.
func (g *Gatherer) Overview(ctx context.Context) (*insight.Overview, error) {
	select {
	case g.gathering <- struct{}{}:
		defer func() { <-g.gathering }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if g.latest != nil && time.Since(g.latest.Time) < overviewAge {
		return g.latest, nil
	}
	reports := map[shard.HostID]report{}
	var shards []cluster.ShardStatus
	var asking errgroup.Group
	asking.Go(func() (err error) {
		shards, err = g.cluster.Shards(ctx)
		return err
	})
	asking.Go(func() error {
		return askAll(ctx, g.host, callReport, true, func(from shard.HostID, r report, _ time.Time) { reports[from] = r })
	})
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	g.latest = g.assemble(reports, shards)
	return g.latest, nil
}

func (g *Gatherer) assemble(reports map[shard.HostID]report, shards []cluster.ShardStatus) *insight.Overview {
	o := &insight.Overview{Cluster: fmt.Sprintf("%016x", g.host.ClusterID()), Time: time.Now(), Level: g.host.Level()}
	names := map[shard.HostID]string{}
	// Followers serve some reads, but the replica with the most requests sees the writes.
	activity := map[shard.ID]host.Activity{}
	for _, m := range g.host.Members() {
		if names[m.ID] = m.Name; m.Removed {
			continue
		}
		r := reports[m.ID]
		r.Host.Name, r.Host.Address, r.Host.Zone = m.Name, m.Addr, m.Labels[cluster.ZoneLabel]
		r.Host.Version, r.Host.MaxLevel = m.Version, m.MaxLevel
		o.Hosts, o.Slow = append(o.Hosts, r.Host), append(o.Slow, r.Slow...)
		for _, a := range r.Activity {
			if old, seen := activity[a.Shard]; !seen || cmp.Or(cmp.Compare(a.Rate, old.Rate), cmp.Compare(a.Quorum, old.Quorum)) > 0 {
				activity[a.Shard] = a
			}
		}
	}
	o.From = names[g.host.ID()]
	slices.SortFunc(o.Slow, func(a, b insight.Request) int { return cmp.Compare(b.Duration, a.Duration) })
	listed := map[string]bool{}
	o.Slow = slices.DeleteFunc(o.Slow, func(r insight.Request) bool {
		repeat := listed[r.Trace]
		listed[r.Trace] = true
		return repeat || len(listed) > slowRequests
	})
	for _, s := range shards {
		a := activity[s.Range.Shard]
		o.Shards = append(o.Shards, insight.Shard{
			ID: uint64(s.Range.Shard), Name: s.Name, Leader: names[s.Status.Leader], NoQuorum: !s.HasQuorum(),
			Rate: a.Rate, Latency: a.Queue + a.Quorum + a.Apply, Queue: a.Queue, Sync: a.Sync, Quorum: a.Quorum, Apply: a.Apply,
		})
		if s.Status.Membership.Phase != shard.Stable {
			o.Changes = append(o.Changes, describeChange(&s.Status, names))
		}
	}
	return o
}

func describeChange(s *shard.Status, names map[shard.HostID]string) insight.Change {
	side := func(hosts []shard.HostID) (voters []insight.Voter) {
		for _, p := range s.Members {
			if slices.Contains(hosts, p.Host) {
				voters = append(voters, insight.Voter{Host: names[p.Host], Reachable: p.Reachable, Lag: p.Lag, Copying: p.Copying, CopiedBytes: p.CopiedBytes})
			}
		}
		slices.SortFunc(voters, func(a, b insight.Voter) int { return cmp.Compare(a.Host, b.Host) })
		return voters
	}
	m := s.Membership
	old := m.Voters
	if m.Phase == shard.Joint {
		old = m.Outgoing
	}
	return insight.Change{
		Shard: uint64(s.ID), Phase: m.Phase.String(), Hold: m.Target.Hold, Leader: names[s.Leader], Old: side(old), New: side(m.Target.Voters),
	}
}
