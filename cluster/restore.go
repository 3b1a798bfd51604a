package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/lifecycle"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/archive"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/shard"
)

var (
	// ErrBadBackup refuses a backup that is damaged or cut short, or has the format of a later release.
	ErrBadBackup = archive.ErrDamaged
	// ErrNotEmpty refuses to restore a backup into a cluster that has data.
	ErrNotEmpty = errors.New("the cluster is not empty")
	// ErrRestoring refuses what must wait until a restore has finished.
	ErrRestoring = lifecycle.ErrRestoring
)

const (
	// A restore holds up to so many exports of named shards in memory, of up to so many bytes
	// each, so that they share their syncs. It streams a larger one.
	batchExports, smallExportBytes = 128, 128 << 10
	// importsAtOnce is how many of them it imports at once.
	importsAtOnce = 16
)

// Restore fills a new cluster, of any size, from what [Cluster.Backup] wrote. The named shards
// and key spaces get their names, ranges and data back, under new IDs.
//
// It first reads the whole backup. It changes nothing if that is an [ErrBadBackup], if it has
// a kind that this host lacks or a later version of the application, or if the cluster is an
// [ErrNotEmpty]. A cluster is empty while none of its named shards, and no shard of the
// backup's key spaces, was ever written to. Restore removes those shards, so send no writes
// until it returns: one that arrives between that check and the removal is lost.
//
// After a [shard.ErrOutcomeUnknown], call it again with the same backup, on any host. A shard or
// a key space takes requests only once it is whole. Until the restore has finished, requests for
// others, and to create, list or delete shards, are refused with [ErrRestoring]. It needs level 2.
func (c *Cluster) Restore(ctx context.Context, backup io.ReadSeeker) error {
	if err := c.checkLevel(ctx, "a restore"); err != nil {
		return err
	}
	summary, in, err := archive.Open(backup)
	if err != nil {
		return err
	}
	r := &restore{Cluster: c, summary: summary, in: in}
	if err := r.checkFit(); err != nil {
		return err
	}
	if err := r.begin(ctx); err != nil {
		return err
	}
	if err = r.load(ctx); err == nil {
		err = r.step(ctx, &directorypb.RestoreStep{Restore: &directorypb.Restore{Digest: summary.Digest, Finished: true}})
	}
	// Another caller may have finished the same restore meanwhile.
	if err != nil && !c.directory.View().State.Restore.GetFinished() {
		return fmt.Errorf("%w: the restore is incomplete, so run it again: %s", shard.ErrOutcomeUnknown, err.Error())
	}
	return nil
}

// Restoring reports whether a restore has begun and not finished, as far as this host knows.
func (c *Cluster) Restoring() bool {
	v := c.directory.View()
	return v != nil && directory.Restoring(v.State)
}

// A restore is one call of Restore.
type restore struct {
	*Cluster
	summary *archive.Summary
	in      *archive.Reader
	// batch holds the exports of named shards that wait to be imported, all of batchKind.
	batch     map[string]io.Reader
	batchKind string
}

func (r *restore) checkFit() error {
	for kind := range r.summary.Names {
		if !r.nameable[kind] {
			return fmt.Errorf("the backup has named shards of kind %q, which this application lacks", kind)
		}
	}
	for kind := range r.summary.Spaces {
		if r.spaces[kind] == nil {
			return fmt.Errorf("the backup has the key space %q, which this application lacks", kind)
		}
	}
	if r.summary.AppVersion > r.host.AppVersion() {
		return fmt.Errorf("the backup is from version %d of the application, and this cluster is at %d: %w",
			r.summary.AppVersion, r.host.AppVersion(), shard.ErrNeedsUpgrade)
	}
	return nil
}

func (r *restore) step(ctx context.Context, step *directorypb.RestoreStep) error {
	writing, cancel := context.WithTimeout(ctx, r.quorumWait())
	defer cancel()
	if _, err := r.directory.Write(writing, &directorypb.Command{Kind: &directorypb.Command_Restore{Restore: step}}); err != nil {
		return err
	}
	if err := r.syncSoon(ctx); err != nil {
		return fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
	}
	r.directory.Announce(ctx)
	return nil
}

// begin returns nil once the directory says that this backup is being restored.
func (r *restore) begin(ctx context.Context) error {
	if err := r.syncSoon(ctx); err != nil {
		return err
	}
	for {
		all := r.directory.List()
		switch now := all.State.Restore; {
		case now == nil:
		case !bytes.Equal(now.Digest, r.summary.Digest):
			return fmt.Errorf("%w: it holds all or part of another backup", ErrNotEmpty)
		case now.Finished:
			return fmt.Errorf("%w: this backup has been restored into it already", ErrNotEmpty)
		default:
			return nil
		}
		spaces := slices.Sorted(maps.Keys(r.summary.Spaces))
		step := &directorypb.RestoreStep{
			Restore: &directorypb.Restore{Digest: r.summary.Digest, Spaces: spaces}, Empty: directory.InTheWay(all.State, all.Records, spaces),
		}
		for _, id := range step.Empty {
			if err := r.checkUnwritten(ctx, shard.ID(id)); err != nil {
				return err
			}
		}
		if err := r.step(ctx, step); err != nil {
			return err
		}
	}
}

func (r *restore) checkUnwritten(ctx context.Context, id shard.ID) error {
	start, sink := io.Pipe()
	var exporting errgroup.Group
	exporting.Go(func() error {
		return sink.CloseWithError(r.export(ctx, id, sink))
	})
	unwritten, err := archive.Unwritten(start)
	if err = errors.Join(err, start.Close(), exporting.Wait()); err != nil || unwritten {
		return err
	}
	if named := r.directory.Names.ByID(id); named.GetName() != "" {
		return fmt.Errorf("%w: %s %q has been written to", ErrNotEmpty, named.Kind, named.Name)
	}
	return fmt.Errorf("%w: shard %d has been written to", ErrNotEmpty, id)
}

// load imports whatever an earlier attempt has not.
func (r *restore) load(ctx context.Context) error {
	for {
		e, err := r.in.Next()
		switch {
		case errors.Is(err, io.EOF) && !bytes.Equal(r.in.Digest, r.summary.Digest):
			return errors.New("the backup has changed since it was checked")
		case errors.Is(err, io.EOF):
			return r.flush(ctx)
		case err != nil:
			return err
		case e.Name != "":
			err = r.loadNamed(ctx, e)
		case directory.Replacing(r.directory.View().State, e.Kind):
			err = r.loadSpace(ctx, e)
		}
		if err != nil {
			return err
		}
	}
}

func (r *restore) loadNamed(ctx context.Context, e archive.Entry) error {
	if err := r.Names(e.Kind).check(e.Name); err != nil || r.directory.Names.ByName(e.Kind, e.Name).GetState() == directory.Ready {
		return err
	}
	if e.Kind != r.batchKind {
		if err := r.flush(ctx); err != nil {
			return err
		}
	}
	start, err := io.ReadAll(io.LimitReader(r.in, smallExportBytes))
	if err != nil {
		return err
	}
	if r.batch == nil {
		r.batch, r.batchKind = map[string]io.Reader{}, e.Kind
	}
	if r.batch[e.Name] = bytes.NewReader(start); len(start) == smallExportBytes {
		r.batch[e.Name] = io.MultiReader(bytes.NewReader(start), r.in)
	} else if len(r.batch) < batchExports {
		return nil
	}
	return r.flush(ctx)
}

func (r *restore) flush(ctx context.Context) error {
	batch := r.batch
	if r.batch = nil; len(batch) == 0 {
		return nil
	}
	_, err := r.lifecycle.Create(ctx, r.batchKind, slices.Sorted(maps.Keys(batch)), func(ctx context.Context, specs ...host.Spec) error {
		imports, ctx := errgroup.WithContext(ctx)
		imports.SetLimit(importsAtOnce)
		for _, s := range specs {
			imports.Go(func() error {
				name, err := NameOf(shard.Info{ID: s.ID, Params: s.Params})
				if err != nil {
					return err
				}
				return r.importShard(ctx, s, batch[name])
			})
		}
		return imports.Wait()
	})
	return err
}

// importShard gives a shard the parameters that it had. Those of an adopted shard are the
// application's own, and those of a shard that was split still show its first range.
func (r *restore) importShard(ctx context.Context, s host.Spec, export io.Reader) error {
	s.Params = nil
	return r.host.Import(ctx, s, export)
}

// loadSpace imports all of a key space, whose first entry is the present one.
func (r *restore) loadSpace(ctx context.Context, e archive.Entry) error {
	kind := e.Kind
	ranges, err := r.summary.Ranges(kind)
	if err != nil {
		return err
	}
	return r.lifecycle.MakeSpace(ctx, kind, ranges, func(ctx context.Context, specs ...host.Spec) (err error) {
		if err := r.removeOld(ctx, kind); err != nil {
			return err
		}
		for i, s := range specs {
			if i > 0 {
				if e, err = r.in.Next(); err != nil {
					return err
				}
			}
			if e.Kind != kind || e.Name != "" || string(e.Start) != ranges[i].Start {
				return fmt.Errorf("%w: the shards of %q are out of order", ErrBadBackup, kind)
			}
			if err := r.importShard(ctx, s, r.in); err != nil {
				return err
			}
		}
		return nil
	})
}

// removeOld removes a key space's empty shards, and those of earlier attempts. If the replicas
// on a host share their storage, those hold the keys that the new ones need.
func (r *restore) removeOld(ctx context.Context, kind string) error {
	if err := r.syncSoon(ctx); err != nil {
		return err
	}
	all := r.directory.List()
	if !directory.Replacing(all.State, kind) {
		return fmt.Errorf("another restore has brought the key space %q meanwhile", kind)
	}
	var abandoned []shard.ID
	for _, record := range all.Records {
		if record.Kind == kind && record.State == directory.Abandoned {
			abandoned = append(abandoned, shard.ID(record.Id))
		}
	}
	// A shard that was reserved but never made is known to be gone only once every host has
	// answered. No request can reach it, so it is enough that the live hosts have been told.
	if err := r.remove(ctx, abandoned, peers.CallTimeout); err != nil && !errors.Is(err, shard.ErrOutcomeUnknown) {
		return err
	}
	return r.remove(ctx, sets.Convert[shard.ID](directory.InTheWay(all.State, nil, []string{kind})), r.quorumWait())
}

func (r *restore) remove(ctx context.Context, ids []shard.ID, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return r.host.Remove(ctx, ids...)
}
