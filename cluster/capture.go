package cluster

import (
	"context"
	"errors"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A Capture is a [host.Capture] of a whole key space, whose Shards are in the order of their keys.
type Capture struct {
	*host.Capture
	// missing counts, for each attempt that has a vote, the parts that lack a yes.
	missing map[multishard.Vote]int
}

// Committed reports whether a transaction was committed at the instant. A snapshot then holds its
// effects, or still has them in its participant: see [multishard.Participant.Effects].
func (c *Capture) Committed(v multishard.Vote) bool {
	missing, voted := c.missing[v]
	return voted && missing <= 0
}

// Capture takes snapshots of all the shards at one instant, for a caller that reads them by itself.
// [Cluster.Backup] is simpler. The capture must be closed. It needs what [Keys.Transact] needs, and
// unless a shard has just been split, not the directory's quorum.
func (k *Keys) Capture(ctx context.Context) (*Capture, error) {
	if err := k.checkTransactions(ctx); err != nil {
		return nil, err
	}
	query := txnfmt.Request{Op: txnfmt.Votes}
	options := host.CaptureOptions{Query: query.Append(txnfmt.Begin(32)), Shards: func(context.Context) (ids []shard.ID, _ error) {
		for _, r := range k.Map().Ranges("", "") {
			ids = append(ids, r.Shard)
		}
		return ids, nil
	}}
	for attempt := 0; ; attempt++ {
		taken, err := k.cluster.host.Capture(ctx, options)
		if err != nil {
			return nil, err
		}
		c := &Capture{taken, map[multishard.Vote]int{}}
		if err = c.countVotes(); err == nil {
			return c, nil
		}
		c.Close()
		if !errors.Is(err, errGap) || attempt == exportAttempts || !backoff.Sleep(ctx, backoff.Delay(attempt, k.cluster.controller.Tick/4, k.cluster.quorumWait())) {
			return nil, errors.Join(err, ctx.Err())
		}
		_ = k.Refresh(ctx) // the next attempt shows whether that has helped
	}
}

var errGap = errors.New("a shard has been split, and the map does not show it yet")

// countVotes also checks that the shards cover every key once.
func (c *Capture) countVotes() error {
	var end string
	for i, id := range c.Shards {
		answer, _ := c.Answer(id)
		l, err := txnfmt.DecodeListing(answer)
		if err != nil {
			return err
		} else if i > 0 && l.Start != end || i == 0 && l.Start != "" {
			return errGap
		}
		end = l.End
		for _, s := range l.Records {
			v := multishard.Vote{s.Born, s.Nonce, s.Time}
			if _, seen := c.missing[v]; !seen {
				c.missing[v] = s.Total
			}
			if c.missing[v] -= s.Parts; s.State == txnfmt.Done {
				c.missing[v] = 0
			}
		}
	}
	if end != "" {
		return errGap
	}
	return nil
}
