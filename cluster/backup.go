package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/archive"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/shard"
)

const (
	// quorumTicks is how long a backup or a restore waits for a shard that does not answer.
	quorumTicks = 40
	// exportAttempts is how many times a backup begins before it gives up.
	exportAttempts = 5
)

// Backup writes every named shard and every key space to w, as one checksummed stream for
// [Cluster.Restore], while the cluster goes on serving. It is of one instant, which is after every
// write acknowledged before the call. Writes are held up for a moment to find one: see
// [host.Host.Capture]. Shards that [host.Host.Create] made are left out unless they are adopted.
//
// Backup carries on through elections, moves and splits, and begins again in the same stream if it
// loses a host that it reads from. It fails if the directory or a shard has no quorum for 20
// election timeouts, and what it wrote is then no backup. It needs level 2.
func (c *Cluster) Backup(ctx context.Context, w io.Writer) error {
	if err := c.checkLevel(ctx, "a backup"); err != nil {
		return err
	}
	b := &backup{Cluster: c, out: archive.NewWriter(w, archive.Header{Cluster: fmt.Sprintf("%016x", c.host.ClusterID()), Started: time.Now().UTC()})}
	for attempt := 1; ; attempt++ {
		if err := b.awaitSplits(ctx); err != nil {
			return err
		}
		taken, err := c.host.Capture(ctx, host.CaptureOptions{Shards: b.list})
		if err == nil {
			err = b.copy(ctx, taken)
			taken.Close()
		} else if !errors.Is(err, shard.ErrChangeUnderWay) {
			return err
		}
		if err == nil {
			return b.out.Finish()
		}
		if attempt == exportAttempts || ctx.Err() != nil || b.out.Restart() != nil {
			return err
		}
	}
}

// checkLevel waits until this host has a map, and refuses a cluster at level 1.
func (c *Cluster) checkLevel(ctx context.Context, what string) error {
	if _, err := c.directory.Await(ctx); err != nil {
		return err
	}
	if c.host.Level() == level.First {
		return fmt.Errorf("%s of a whole application needs level 2: %w", what, shard.ErrNeedsUpgrade)
	}
	return nil
}

func (c *Cluster) quorumWait() time.Duration { return quorumTicks * c.controller.Tick }

// syncSoon gives this host the directory as it is now, unless that has no quorum.
func (c *Cluster) syncSoon(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.quorumWait())
	defer cancel()
	return c.directory.Sync(ctx)
}

// export is [host.Shard.Export], but gives up on a shard that does not begin to answer.
func (c *Cluster) export(ctx context.Context, id shard.ID, w io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	out := &firstByteWriter{Writer: w, silence: time.AfterFunc(c.quorumWait(), cancel)}
	err := c.host.Shard(id).Export(ctx, out)
	if err != nil && !out.silence.Stop() && !out.begun {
		err = fmt.Errorf("shard %d has not answered for %v: %w", id, c.quorumWait(), err)
	}
	out.silence.Stop()
	return err
}

type firstByteWriter struct {
	io.Writer
	silence *time.Timer
	begun   bool
}

func (w *firstByteWriter) Write(p []byte) (int, error) {
	w.silence.Stop()
	w.begun = true
	return w.Writer.Write(p)
}

// A backup is one call of Backup.
type backup struct {
	*Cluster
	out *archive.Writer
	// entries describe the shards that were last listed.
	entries []archive.Entry
}

// list is called last when the shards are at rest. A snapshot does not say which keys it covers. But
// the directory records a split before the shard hears of it, so if it shows none, its ranges hold.
func (b *backup) list(ctx context.Context) (ids []shard.ID, _ error) {
	if err := b.syncSoon(ctx); err != nil {
		return nil, err
	} else if b.Restoring() {
		return nil, ErrRestoring
	}
	all := b.directory.List()
	b.entries = b.entries[:0]
	for _, space := range all.State.Spaces {
		for i, r := range all.Maps[space.Kind].Ranges("", "") {
			if space.Shards[i].Split != nil {
				return nil, fmt.Errorf("%w: the split of shard %d has not ended", shard.ErrChangeUnderWay, r.Shard)
			}
			ids = append(ids, r.Shard)
			b.entries = append(b.entries, archive.Entry{Kind: space.Kind, Start: []byte(r.Start), End: []byte(r.End), Generation: r.Generation})
		}
	}
	for _, r := range all.Records {
		if r.State == directory.Ready {
			ids, b.entries = append(ids, shard.ID(r.Id)), append(b.entries, archive.Entry{Kind: r.Kind, Name: r.Name})
		}
	}
	return ids, nil
}

func (b *backup) awaitSplits(ctx context.Context) error {
	for waited := 0; ; waited++ {
		_, err := b.list(ctx)
		if !errors.Is(err, shard.ErrChangeUnderWay) || waited == quorumTicks || !peers.Sleep(ctx, b.host, b.controller.Tick) {
			return err
		}
	}
}

func (b *backup) copy(ctx context.Context, taken *host.Capture) error {
	b.log.Info("Captured the shards for a backup", "shards", len(taken.Shards), "writes_held", taken.Held)
	for i, id := range taken.Shards {
		b.out.Begin(b.entries[i])
		failure := taken.Export(ctx, id, b.out)
		if err := cmp.Or(b.out.End(failure == nil), failure); err != nil {
			return err
		}
	}
	return nil
}
