package cluster

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/internal/archive"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	// quorumTicks is how long a backup or a restore waits for a shard that does not answer.
	quorumTicks = 40
	// exportAttempts is how many times a backup begins to copy one shard before it gives up.
	exportAttempts = 5
)

// Backup writes every named shard and every key space to w, as one checksummed stream for
// [Cluster.Restore], while the cluster goes on serving. It holds every write acknowledged
// before the call. The shards are copied one after another, so it is not of one instant.
// Shards that [host.Host.Create] made are left out unless they are adopted.
//
// Backup carries on through elections, moves and splits. It fails if the directory or a shard
// has no quorum for 20 election timeouts, and what it wrote is then no backup. It needs level 2.
func (c *Cluster) Backup(ctx context.Context, w io.Writer) error {
	if err := c.checkLevel(ctx, "a backup"); err != nil {
		return err
	}
	if err := c.syncSoon(ctx); err != nil {
		return err
	} else if c.Restoring() {
		return ErrRestoring
	}
	b := &backup{c, archive.NewWriter(w, archive.Header{Cluster: fmt.Sprintf("%016x", c.host.ClusterID()), Started: time.Now().UTC()})}
	all := c.directory.List()
	for _, space := range all.State.Spaces {
		if err := b.copySpace(ctx, space.Kind); err != nil {
			return fmt.Errorf("the key space %q: %w", space.Kind, err)
		}
	}
	for _, r := range all.Records {
		if r.State != directory.Ready {
			continue
		}
		if err := b.copyNamed(ctx, r); err != nil {
			return fmt.Errorf("%s %q: %w", r.Kind, r.Name, err)
		}
	}
	if err := c.syncSoon(ctx); err != nil {
		return err
	} else if (all.State.Restore == nil) != (c.directory.View().State.Restore == nil) {
		return ErrRestoring
	}
	return b.out.Finish()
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
func (c *Cluster) export(ctx context.Context, id shard.ID, w io.Writer) (begun bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	out := &firstByteWriter{Writer: w, silence: time.AfterFunc(c.quorumWait(), cancel)}
	err = c.host.Shard(id).Export(ctx, out)
	if err != nil && !out.silence.Stop() && !out.begun {
		err = fmt.Errorf("shard %d has not answered for %v: %w", id, c.quorumWait(), err)
	}
	out.silence.Stop()
	return out.begun, err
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
}

// copyShard adds an entry, and tries again if the copy breaks off. It keeps the entry only
// if valid, which looks at the directory after the copy, says so.
func (b *backup) copyShard(ctx context.Context, id shard.ID, e archive.Entry, valid func(copied bool) (bool, error)) (kept bool, err error) {
	for attempt := 1; ; attempt++ {
		b.out.Begin(e)
		begun, failure := b.export(ctx, id, b.out)
		ok, err := valid(failure == nil)
		kept = ok && failure == nil
		if err := cmp.Or(b.out.End(kept), err); err != nil || kept || !ok {
			return kept, err
		}
		if !begun || attempt == exportAttempts {
			return false, failure
		}
	}
}

// copyNamed leaves out a shard that is deleted before its turn.
func (b *backup) copyNamed(ctx context.Context, r *directorypb.Record) error {
	id := shard.ID(r.Id)
	_, err := b.copyShard(ctx, id, archive.Entry{Kind: r.Kind, Name: r.Name}, func(copied bool) (_ bool, err error) {
		if !copied {
			err = b.syncSoon(ctx)
		}
		return copied || b.directory.Names.ByID(id).GetState() == directory.Ready, err
	})
	return err
}

// copySpace goes through the keys in order. Shards only ever split, so the end of one starts another.
//
// An export does not say which keys it covers. But the directory records a split before the
// shard hears of it. So if the directory shows none under way after the export, and the
// same generation as before, the export covers the range that the directory shows.
func (b *backup) copySpace(ctx context.Context, kind string) error {
	at := func(key string) (*directorypb.Shard, router.Range) {
		v := b.directory.View()
		space := directory.SpaceOf(v.State, kind)
		return space.Shards[directory.ShardIndex(space, key)], v.Maps[kind].Find(key)
	}
	for key, waited := "", 0; ; {
		s, keys := at(key)
		if s.Split != nil {
			if waited++; waited > quorumTicks || !peers.Sleep(ctx, b.host, b.controller.Tick) {
				return cmp.Or(ctx.Err(), fmt.Errorf("%w: the split of shard %d has not ended", shard.ErrChangeUnderWay, s.Id))
			}
			if err := b.syncSoon(ctx); err != nil {
				return err
			}
			continue
		}
		e := archive.Entry{Kind: kind, Start: []byte(keys.Start), End: []byte(keys.End), Generation: keys.Generation}
		kept, err := b.copyShard(ctx, keys.Shard, e, func(bool) (bool, error) {
			err := b.syncSoon(ctx)
			now, _ := at(key)
			return now.Split == nil && now.Id == s.Id && now.Generation == s.Generation, err
		})
		switch {
		case err != nil || kept && keys.End == "":
			return err
		case b.Restoring():
			return ErrRestoring
		case kept:
			key, waited = keys.End, 0
		}
	}
}
