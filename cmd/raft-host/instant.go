package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

var errStopped = errors.New("the loop has ended")

// entriesOfOneInstant yields the keys that have a prefix. An entry is valid until the next.
func entriesOfOneInstant(ctx context.Context, cfg client.Config, prefix []byte) iter.Seq2[ops.Entry, error] {
	return func(yield func(ops.Entry, error) bool) {
		// A shard that is idle may still store keys that expired before the instant.
		began := time.Now().UnixMilli()
		err := eachDump(ctx, cfg, func(dump io.Reader) error {
			return kv.ReadDumpEntries(dump, func(e ops.Entry) error {
				if bytes.HasPrefix(e.Key, prefix) && (e.Expires == 0 || e.Expires > began) && !yield(e, nil) {
					return errStopped
				}
				return nil
			})
		})
		if err != nil && !errors.Is(err, errStopped) {
			yield(ops.Entry{}, err)
		}
	}
}

func eachDump(ctx context.Context, cfg client.Config, use func(io.Reader) error) error {
	pool, err := remote.NewPool(cfg.Endpoints, cfg.Token, cfg.TLS)
	if err != nil {
		return err
	}
	defer pool.Close()
	reaching, cancel := context.WithTimeout(ctx, cfg.Timeout)
	defer cancel()
	var hosts *pb.ListHostsResponse
	addr, err := remote.Reach(reaching, pool, func(ctx context.Context, c *connect.Client) (err error) {
		hosts, err = rpc.NewClusterServiceClient(c).ListHosts(ctx, &pb.ListHostsRequest{})
		return err
	})
	if err != nil {
		return err
	} else if hosts.GetLevel() < 2 {
		return fmt.Errorf("an export of one instant needs level 2: %w", shard.ErrNeedsUpgrade)
	}
	dumps, err := remote.OpenDumps(ctx, pool, addr, cfg.Timeout)
	if err != nil {
		return err
	}
	defer dumps.Close()
	for {
		if err := dumps.Next(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := use(dumps); err != nil {
			return err
		}
	}
}
