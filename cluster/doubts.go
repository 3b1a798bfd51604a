package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/shard"
)

const (
	doubtsCall = "cluster.doubts"
	// maxDoubts is how many of each kind, blocked and settled, a host reports.
	maxDoubts = 1000
)

// A Doubt is a transaction whose outcome a shard did not hear from its caller. Until it is settled,
// it blocks the keys that it has locked there.
type Doubt struct {
	// ID is the same in all the transaction's shards.
	ID    string
	Shard shard.ID
	// Keys are the first few that it has locked in that shard.
	Keys [][]byte
	// Since is when it was found overdue.
	Since time.Time
	// Cause says why it cannot be settled, until it is.
	Cause string
	// Settled is when that was, or zero, and Committed how.
	Settled   time.Time
	Committed bool
}

// Doubts lists the transactions that block keys now, and those that the live hosts have lately
// settled in place of their callers, oldest first. It needs no quorum, and wakes no shard.
func (c *Cluster) Doubts(ctx context.Context) []Doubt {
	type place struct {
		id    string
		shard shard.ID
	}
	var mu sync.Mutex
	var all []Doubt
	places := map[place]int{}
	peers.CallAll(ctx, c.host, doubtsCall, c.controller.Tick, func(reply []byte) {
		var doubts []Doubt
		if json.Unmarshal(reply, &doubts) != nil {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		for _, d := range doubts {
			if i, seen := places[place{d.ID, d.Shard}]; !seen {
				places[place{d.ID, d.Shard}], all = len(all), append(all, d)
			} else if !d.Settled.IsZero() { // the other replica is behind
				all[i] = d
			}
		}
	})
	slices.SortFunc(all, func(a, b Doubt) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Shard, b.Shard)) })
	return all
}

func (c *Cluster) serveDoubts(context.Context, shard.HostID, []byte) ([]byte, error) {
	var blocked, settled []Doubt
	for _, k := range c.spaces {
		if k.coordinator == nil {
			continue
		}
		for _, d := range k.coordinator.Doubts() {
			if d.Settled.IsZero() {
				blocked = append(blocked, Doubt(d))
			} else {
				settled = append(settled, Doubt(d))
			}
		}
	}
	return json.Marshal(slices.Concat(blocked[:min(len(blocked), maxDoubts)], settled[max(len(settled)-maxDoubts, 0):]))
}

// settleAll is for a recovered host, which has every shard and no caller.
func (c *Cluster) settleAll(ctx context.Context) (settled []Doubt, err error) {
	for _, k := range c.spaces {
		if k.coordinator == nil {
			continue
		}
		doubts, err := k.coordinator.SettleAll(ctx)
		if err != nil {
			return nil, err
		}
		for _, d := range doubts {
			settled = append(settled, Doubt(d))
		}
	}
	return settled, nil
}
