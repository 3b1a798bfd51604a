package directory

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/shard"
)

// Write applies a command to the directory, which takes its quorum.
func (c *Client) Write(ctx context.Context, command *directorypb.Command) ([]byte, error) {
	data, err := proto.Marshal(command)
	if err != nil {
		return nil, err
	}
	result, err := c.host.Shard(ID).Write(ctx, data)
	if err != nil {
		return nil, fmt.Errorf("writing to the directory: %w", err)
	}
	return result, nil
}

// Assign records placements, and returns the assignments that would undo them.
func (c *Client) Assign(ctx context.Context, list []*directorypb.Assignment) ([]*directorypb.Assignment, error) {
	undo, err := c.AssignIf(ctx, &directorypb.Assignments{List: list})
	if err == nil {
		c.Announce(ctx)
	}
	return undo, err
}

// AssignIf is Assign with a condition on the policy, and does not announce the change.
func (c *Client) AssignIf(ctx context.Context, changes *directorypb.Assignments) ([]*directorypb.Assignment, error) {
	result, err := c.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Assign{Assign: changes}})
	if err != nil {
		return nil, err
	}
	var undo directorypb.Assignments
	if err := proto.Unmarshal(result, &undo); err != nil {
		return nil, err
	}
	if err := c.FetchLatest(ctx); err != nil {
		c.log.Debug("The new map of shards is left to the next refresh", "error", err)
	}
	return undo.List, nil
}

// Amend changes part of some placements, starting over for those that another
// changes meanwhile. It returns the assignments that would undo it.
func (c *Client) Amend(ctx context.Context, ids []shard.ID, change func(*directorypb.Placement) error) (undo []*directorypb.Assignment, err error) {
	if err := c.Sync(ctx); err != nil {
		return nil, err
	}
	left := map[shard.ID]bool{}
	for _, id := range ids {
		left[id] = true
	}
	for len(left) > 0 {
		var list []*directorypb.Assignment
		for _, id := range slices.Sorted(maps.Keys(left)) {
			seen := c.Placement(id)
			if seen == nil {
				return undo, errNoShard(id)
			}
			a := Amended(id, seen, func(p *directorypb.Placement) { err = change(p) })
			if list = append(list, a); err != nil {
				return undo, err
			}
		}
		done, err := c.Assign(ctx, list)
		if err == nil {
			err = c.Sync(ctx)
		}
		if undo = append(undo, done...); err != nil {
			return undo, err
		}
		for _, a := range done {
			delete(left, shard.ID(a.Shard))
		}
	}
	return undo, nil
}

// SetPolicy changes the policy, and announces that.
func (c *Client) SetPolicy(ctx context.Context, change *directorypb.PolicyChange) error {
	if _, err := c.Await(ctx); err != nil {
		return err
	}
	if _, err := c.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Policy{Policy: change}}); err != nil {
		return err
	}
	if err := c.Sync(ctx); err != nil {
		c.log.Debug("The new policy is left to the next refresh", "error", err)
	}
	c.Announce(ctx)
	return nil
}

// CheckShards returns an error if this host's view lacks any of the shards.
func (c *Client) CheckShards(ctx context.Context, ids []shard.ID) error {
	if _, err := c.Await(ctx); err != nil {
		return err
	}
	for _, id := range ids {
		if c.Placement(id) == nil {
			return errNoShard(id)
		}
	}
	return nil
}

func errNoShard(id shard.ID) error { return fmt.Errorf("shard %d: %w", id, shard.ErrNotFound) }

// WriteRecords is Write for a command whose result is records.
func (c *Client) WriteRecords(ctx context.Context, command *directorypb.Command) ([]*directorypb.Record, error) {
	result, err := c.Write(ctx, command)
	if err != nil {
		return nil, err
	}
	var records directorypb.Records
	err = proto.Unmarshal(result, &records)
	return records.List, err
}

// Transition changes the state of those of the records that are still in the state from.
func (c *Client) Transition(ctx context.Context, records []*directorypb.Record, from, to directorypb.State) error {
	t := &directorypb.Transition{From: from, To: to}
	for _, r := range records {
		t.Shards = append(t.Shards, r.Id)
	}
	_, err := c.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Transition{Transition: t}})
	return err
}
