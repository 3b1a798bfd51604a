package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/bulk"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// unknownCall is in the error with which a host refuses a call that is newer than it.
const unknownCall = "no request that this host knows"

// Scan returns one page of keys. For an End or Reverse the cluster must be at level 2,
// or the error is [shard.ErrNeedsUpgrade].
func (c *Client) Scan(ctx context.Context, scan ops.Scan) (ops.Page, error) {
	if min(scan.Limit, scan.FirstSlot, scan.SlotCount) < 0 {
		return ops.Page{}, fmt.Errorf("%w: a scan's limit and slots cannot be negative", ops.ErrInvalid)
	}
	reply, err := c.askAbout(ctx, ops.Range{Prefix: scan.Prefix, From: scan.From, End: scan.End}, func() *pb.Call { return apiconv.ScanToCall(scan) })
	page := apiconv.PageFromProto(reply.GetScan())
	if scan.Bare { // to a host of the first release, this was KeysOnly
		for i, e := range page.Entries {
			page.Entries[i] = ops.Entry{Key: e.Key}
		}
	}
	return page, err
}

// Entries yields all of a scan's keys in order, fetching pages of scan.Limit as
// it goes. An error is the last thing that it yields. It is not a snapshot, but
// a key that exists throughout comes exactly once.
func (c *Client) Entries(ctx context.Context, scan ops.Scan) iter.Seq2[ops.Entry, error] {
	return func(yield func(ops.Entry, error) bool) {
		for scan := scan; ; {
			page, err := c.Scan(ctx, scan)
			if err != nil {
				yield(ops.Entry{}, err)
				return
			}
			for _, entry := range page.Entries {
				if !yield(entry, nil) {
					return
				}
			}
			if !scan.Advance(page) {
				return
			}
		}
	}
}

// Count returns the number of keys in a range, which it counts shard by shard and not
// at one instant. Before the cluster is at level 2 the error may be [shard.ErrNeedsUpgrade].
func (c *Client) Count(ctx context.Context, keys ops.Range) (int64, error) {
	reply, err := c.askAbout(ctx, keys, func() *pb.Call {
		req := &pb.CountRequest{Prefix: bytes.Clone(keys.Prefix), From: bytes.Clone(keys.From), End: bytes.Clone(keys.End)}
		return &pb.Call{Request: &pb.Call_Count{Count: req}}
	})
	return int64(reply.GetCount().GetKeys()), err
}

// DeleteRange deletes the keys of a range in order, each by itself, and returns how
// many. A key that exists throughout is deleted, and one that is written meanwhile may
// be. The zero Range is every key. After an error it is safe to call again, and the
// error is a [shard.ErrOutcomeUnknown] if any key may have been deleted. Config.Timeout
// bounds each page and each deletion, not the whole.
func (c *Client) DeleteRange(ctx context.Context, keys ops.Range) (deleted int64, err error) {
	return bulk.DeleteRange(ctx, c, keys)
}

// askAbout has any host answer a read of a range.
func (c *Client) askAbout(ctx context.Context, keys ops.Range, call func() *pb.Call) (*pb.Reply, error) {
	if max(len(keys.Prefix), len(keys.From), len(keys.End)) > ops.MaxKeyBytes {
		return nil, ops.ErrKeyTooLarge
	}
	ctx, cancel := c.bound(ctx)
	defer cancel()
	reply, err := c.links.askAny(ctx, len(keys.Prefix)+len(keys.From)+len(keys.End), call)
	if errors.Is(err, ops.ErrInvalid) && strings.Contains(err.Error(), unknownCall) {
		err = fmt.Errorf("a host is too old for this request: %w", shard.ErrNeedsUpgrade)
	}
	return reply, err
}
