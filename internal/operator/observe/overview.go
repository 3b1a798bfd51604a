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
	if r.Host, err = g.telemetry.window.read(ctx); err != nil {
		return r, err
	}
	// The rest needs no SDK.
	if rate, known := g.rate(ctx); known {
		r.Host.Rate = rate
	}
	for _, m := range g.host.Members() {
		if _, measured := r.Host.Peers[m.Name]; !measured && !m.Removed && m.ID != g.host.ID() {
			r.Host.Peers[m.Name] = insight.Peer{Live: m.Live}
		}
	}
	return r, nil
}

// Overview gathers the state of the cluster. It needs no quorum and wakes no
// shard. The result must not be changed.
func (g *Gatherer) Overview(ctx context.Context) (*insight.Overview, error) {
	return g.overview.get(ctx, func() (*insight.Overview, error) { return g.gatherOverview(ctx) })
}

func (g *Gatherer) gatherOverview(ctx context.Context) (*insight.Overview, error) {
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
	return g.assemble(reports, shards), nil
}

func (g *Gatherer) assemble(reports map[shard.HostID]report, shards []cluster.ShardStatus) *insight.Overview {
	o := &insight.Overview{Cluster: fmt.Sprintf("%016x", g.host.ClusterID()), Time: time.Now(), Level: g.host.Level()}
	names := map[shard.HostID]string{}
	// Followers serve some reads, but the replica with the most requests sees the writes.
	activity := map[shard.ID]host.Activity{}
	for _, m := range g.host.Members() {
		if names[m.ID] = m.Name; m.Removed { // another host may have the name now
			names[m.ID] += "~" + m.ID.String()[:4]
		}
	}
	for _, m := range g.cluster.Hosts() {
		r := reports[m.ID]
		r.Host.Draining, r.Host.LowDisk = m.Draining, m.LowDisk
		r.Host.Replicas, r.Host.Leading, r.Host.Asleep = 0, 0, 0 // the first release sends counts of its own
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
	hosts := map[string]*insight.Host{}
	for i := range o.Hosts {
		hosts[o.Hosts[i].Name] = &o.Hosts[i]
	}
	for _, s := range shards {
		o.Shards = append(o.Shards, describeShard(&s, activity[s.Range.Shard], names, reports))
		if s.Status.Membership.Phase != shard.Stable {
			o.Changes = append(o.Changes, describeChange(&s.Status, names))
		}
		for _, p := range s.Status.Members {
			if h := hosts[names[p.Host]]; h != nil {
				countReplica(h, &s.Status, p.Host)
			}
		}
	}
	return o
}

func countReplica(h *insight.Host, s *shard.Status, id shard.HostID) {
	if h.Replicas++; s.Leader == id {
		h.Leading++
	}
	if s.Asleep {
		h.Asleep++
	}
}

func describeShard(s *cluster.ShardStatus, a host.Activity, names map[shard.HostID]string, reports map[shard.HostID]report) insight.Shard {
	described := insight.Shard{ID: uint64(s.Range.Shard), Name: s.Name, Leader: names[s.Status.Leader], NoQuorum: !s.HasQuorum()}
	if !described.NoQuorum { // or else the figures are of requests that it can no longer serve
		described.Rate, described.Latency = a.Rate, a.Queue+a.Quorum+a.Apply
		described.Queue, described.Sync, described.Quorum, described.Apply = a.Queue, a.Sync, a.Quorum, a.Apply
	}
	members := s.Status.Members
	if s.Status.Host == 0 { // no replica answered
		for _, id := range s.Range.Hosts {
			members = append(members, shard.Progress{Host: id})
		}
	}
	for _, p := range members {
		if slices.Contains(s.Status.Membership.Learners, p.Host) {
			described.Learners = append(described.Learners, names[p.Host])
		} else {
			described.Voters = append(described.Voters, names[p.Host])
		}
		// A follower takes a leader that has just died to be reachable for a while yet.
		lost := s.Status.Leader == 0 && !reports[p.Host].Host.Answered
		if lost || !p.Reachable || p.Stuck || s.Failures[p.Host] != "" {
			described.Down = append(described.Down, names[p.Host])
		}
	}
	for _, list := range [][]string{described.Voters, described.Learners, described.Down} {
		slices.Sort(list)
	}
	return described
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
