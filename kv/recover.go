package kv

import (
	"context"
	"errors"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
)

// Recover is [cluster.Recover] for a cluster whose only space is the store, with
// the database open on a copy of the surviving host's. Later versions of keys are
// far past those that lost writes may have had.
func (db *DB) Recover(ctx context.Context, cfg cluster.Config) (*cluster.Cluster, cluster.Recovery, error) {
	c, r, err := cluster.Recover(ctx, cfg, func(string) []router.Range { return db.slotOwners.ranges() })
	if err != nil {
		return nil, r, errors.Join(db.Err(), err)
	}
	// A fault of the database fails every replica, which is no reason to drop them.
	if err = db.Err(); err == nil {
		err = db.raiseVersions(ctx, c)
	}
	if err != nil {
		return nil, cluster.Recovery{}, errors.Join(err, c.Close())
	}
	return c, r, nil
}

// raiseVersions has every shard load no keys, with a version past them all.
func (db *DB) raiseVersions(ctx context.Context, c *cluster.Cluster) error {
	ranges := c.Keys(Kind).Map().Ranges("", "")
	var highest uint64
	for _, r := range ranges {
		stored, err := readCommit(db.pebble, r.Shard)
		if err != nil {
			return err
		}
		highest = max(highest, stored.version)
	}
	for _, r := range ranges {
		first, last := ops.SlotSpan(r.Start, r.End)
		command := appendNumbers(span{first, last, r.Generation}.appendTo([]byte{typeLoad}), highest+versionGap)
		if _, err := replyOf(c.Host().Shard(r.Shard).Write(ctx, command)); err != nil {
			return err
		}
	}
	return nil
}

func (h *slotOwners) ranges() []router.Range {
	h.mu.Lock()
	defer h.mu.Unlock()
	var ranges []router.Range
	for id, s := range h.byShard {
		r := s.keys()
		r.Shard, r.Generation = id, s.generation
		ranges = append(ranges, r)
	}
	return ranges
}
