package commands

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

const (
	lookInterval = 250 * time.Millisecond
	// recentLooks is how many looks back a voter may be, and still count as caught up.
	recentLooks = 4
)

// A look is the state of the hosts and the shards, as the commands wait and host can-stop judge it.
type look struct {
	// troubles says, by name, why a host takes no requests. It is empty for one that does.
	troubles map[string]string
	// unreachable has, by name, the hosts that a host cannot reach.
	unreachable map[string][]string
	// shards has the directory too, and the shards that it does not list.
	shards []shardReport
	// earlier has the shards' commit indexes of a moment ago, where they had a leader.
	earlier map[uint64]uint64
}

// A looker takes one look after another.
type looker struct {
	operator
	// commits has the commit indexes of the latest looks, the oldest first.
	commits []map[uint64]uint64
}

// next waits a moment, unless it is the first call, and looks.
func (lr *looker) next(ctx context.Context) (look, error) {
	if len(lr.commits) > 0 && !backoff.Sleep(ctx, lookInterval) {
		return look{}, ctx.Err()
	}
	if deadline, ok := ctx.Deadline(); ok && len(lr.commits) > 0 && time.Until(deadline) < lookInterval {
		<-ctx.Done() // a look in haste would blame hosts that had no time to answer
		return look{}, ctx.Err()
	}
	s, err := lr.surveyFor(ctx, &rafthostv1.ListShardsRequest{IncludeUnlisted: true})
	if err != nil {
		return look{}, err
	}
	// The hosts are asked last, so that one which has just stopped is noticed.
	hosts, err := lr.inspectFully(ctx, &rafthostv1.InspectHostsRequest{})
	if err != nil {
		return look{}, err
	}
	l := look{troubles: map[string]string{}, unreachable: map[string][]string{}, shards: append(s.shards, s.directory)}
	for _, h := range hosts.GetHosts() {
		l.troubles[h.GetName()], l.unreachable[h.GetName()] = h.GetTrouble(), h.GetUnreachable()
	}
	commits := map[uint64]uint64{}
	for _, s := range l.shards {
		if s.Quorum {
			commits[s.ID] = s.CommitIndex
		}
	}
	if len(lr.commits) > 0 {
		l.earlier = lr.commits[0]
	}
	lr.commits = append(lr.commits[max(len(lr.commits)+1-recentLooks, 0):], commits)
	return l, nil
}

// accepting narrows the endpoints to one that takes the token, if the first to answer does not.
// During an upgrade, the old hosts cannot have a token for monitoring.
func (o operator) accepting(ctx context.Context) (operator, error) {
	_, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
	if !errors.Is(err, apiconv.ErrDenied) {
		return o, err
	}
	for _, addr := range o.pool.Endpoints() {
		one := o
		one.pool, one.timeout = o.pool.Only(addr), min(o.timeout, time.Second)
		if _, err := ask(ctx, one, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{}); err == nil {
			o.pool = one.pool
			return o, nil
		}
	}
	return o, err
}

// unfit says why a voter cannot be counted on, or nothing if it is reachable and caught up.
//
// Under load a voter always lacks the newest entries. So it is also caught up if it holds all that was
// committed a moment ago. It holds at least the commit index less its lag, which counts from the log's end.
func (l look) unfit(s *shardReport, host string) string {
	i := slices.IndexFunc(s.Replicas, func(r replicaReport) bool { return r.Host == host })
	trouble, member := l.troubles[host]
	switch {
	case !member:
		return host + " is no longer in the cluster"
	case trouble != "":
		return host + " " + trouble
	case i < 0:
		return host + " has no replica"
	}
	earlier, seen := l.earlier[s.ID]
	switch r := s.Replicas[i]; {
	case r.Failure != "":
		return fmt.Sprintf("the replica on %s has stopped: %s", host, r.Failure)
	case !r.Reachable:
		return host + " is unreachable"
	case r.Stuck:
		return fmt.Sprintf("the state machine on %s is stuck", host)
	case r.Copying:
		return host + " is being sent a snapshot"
	case r.Outpaced || r.Lag > 0 && (!seen || s.CommitIndex < earlier+r.Lag):
		return fmt.Sprintf("%s is behind, with a lag of %d", host, r.Lag)
	}
	return ""
}

// connected reports whether two hosts reach each other.
func (l look) connected(a, b string) bool {
	return !slices.Contains(l.unreachable[a], b) && !slices.Contains(l.unreachable[b], a)
}

// leaderless says why a shard has no leader that can commit, or nothing.
func leaderless(s *shardReport) string {
	if s.Quorum {
		return ""
	}
	return cmp.Or(s.notes(), "no quorum")
}

// reasons are what keeps a gate shut, one a line.
type reasons []string

func (rs *reasons) addShard(s *shardReport, why string) {
	switch {
	case why == "":
	case s.ID == uint64(cluster.DirectoryID):
		*rs = append(*rs, "the directory: "+cmdline.Printable(why))
	default:
		*rs = append(*rs, s.title()+": "+cmdline.Printable(why))
	}
}

// String puts each of the first few on a new line.
func (rs reasons) String() string {
	shown := slices.Clone(rs[:min(len(rs), shardsShown)])
	if more := len(rs) - len(shown); more > 0 {
		shown = append(shown, fmt.Sprintf("and %d more", more))
	}
	return "\n  " + strings.Join(shown, "\n  ")
}
