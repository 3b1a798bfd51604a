package commands

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/operator/backup"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

const (
	// loadsInFlight bounds a restore's memory, at one part of a dump each.
	loadsInFlight = 8
	// restoreKey exists from before a restore loads its first key until it has
	// loaded its last. As an ordinary key it is replicated like the data that it
	// describes, goes with that data in a flush, and needs no upgrade of the hosts.
	restoreKey = "raft-host:unfinished-restore"
)

// A restoreMark is the value of restoreKey: which backup is being loaded.
type restoreMark struct {
	Digest  string    `json:"digest"`
	Cluster string    `json:"cluster"`
	Taken   time.Time `json:"taken"`
}

func (m *restoreMark) String() string {
	return fmt.Sprintf("the backup of cluster %s taken at %s", cmdline.Printable(m.Cluster), m.Taken.Format(time.RFC3339))
}

// readRestoreMark returns nil unless a restore is unfinished.
func readRestoreMark(ctx context.Context, get func(context.Context, []byte) (ops.Entry, error)) (*restoreMark, error) {
	entry, err := get(ctx, []byte(restoreKey))
	if errors.Is(err, ops.ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	mark := new(restoreMark)
	if err := json.Unmarshal(entry.Value, mark); err != nil {
		return nil, fmt.Errorf("the key %s was not written by a restore, so delete it: %w", restoreKey, err)
	}
	return mark, nil
}

// unfinishedRestore is for reports, which must work without a quorum and wake no
// shard. It returns nil if it cannot tell.
func (o operator) unfinishedRestore(ctx context.Context) *restoreMark {
	cfg := o.client
	cfg.Timeout = min(cfg.Timeout, time.Second)
	store, err := client.New(cfg)
	if err != nil {
		return nil
	}
	defer store.Close()
	stale, _ := readRestoreMark(ctx, store.GetStale)
	if stale != nil {
		if current, err := readRestoreMark(ctx, store.Get); err == nil {
			return current
		}
	}
	return stale
}

// requireNoRestore keeps part of one backup from being copied as the whole of another.
func (o operator) requireNoRestore(ctx context.Context) error {
	store, err := client.New(o.client)
	if err != nil {
		return err
	}
	defer store.Close()
	mark, err := readRestoreMark(ctx, store.Get)
	if mark != nil {
		return fmt.Errorf("a restore is unfinished, so the cluster has only part of %v: finish that with 'raft-host restore DIR --resume', or delete the key %s", mark, restoreKey)
	}
	return err
}

func restoreCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "restore DIR", Short: "Load a backup into a new, empty cluster of any size", Args: cobra.ExactArgs(1)}
	check := cmd.Flags().Bool("check", false, "only check the backup, which needs no cluster")
	resume := cmd.Flags().Bool("resume", false, "finish an interrupted restore of this backup; keys that exist are left alone")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		if file, found := backup.FindApplication(args[0]); found {
			return o.restoreApplication(ctx, cmd, file, *check)
		}
		m, err := backup.Check(args[0])
		if err != nil {
			return fmt.Errorf("nothing was loaded: %w", err)
		} else if *check {
			return printBackup(cmd, "checked", m)
		}
		if err := o.requireProgram(ctx, true); err != nil {
			return fmt.Errorf("nothing was loaded: %w", err)
		}
		store, err := client.New(o.client)
		if err != nil {
			return err
		}
		defer store.Close()
		if err := o.beginRestore(ctx, store, m, *resume); err != nil {
			return fmt.Errorf("nothing was loaded: %w", err)
		}
		if err = o.load(ctx, cmd, args[0], m); err == nil {
			_, err = store.Delete(ctx, []byte(restoreKey))
		}
		if err != nil {
			return fmt.Errorf("the restore is incomplete; run it again with --resume: %w", err)
		}
		return printBackup(cmd, "restored", m)
	})
}

// requireProgram keeps a backup of the store from another application, and the other way round.
func (o operator) requireProgram(ctx context.Context, ofStore bool) error {
	hosts, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
	switch {
	case err != nil || isStore(hosts) == ofStore:
		return err
	case ofStore:
		return fmt.Errorf("this is a backup of the key-value store, and the cluster runs %s", cmdline.Printable(hosts.GetProgram()))
	}
	return errors.New("this is a backup of another application, and the cluster runs the key-value store")
}

// beginRestore returns nil once the cluster is marked as loading this backup.
func (o operator) beginRestore(ctx context.Context, store *client.Client, m *backup.Manifest, resume bool) error {
	mark, err := readRestoreMark(ctx, store.Get)
	switch {
	case err != nil:
		return err
	case mark != nil && mark.Digest != m.Digest():
		return fmt.Errorf("the cluster is not empty: it holds part of another backup, %v", mark)
	case mark != nil && !resume:
		return errors.New("the cluster is not empty: a restore of this backup is under way or was interrupted; to finish it, give --resume")
	case mark != nil:
		return nil
	case resume:
		err = o.requireUntouched(ctx, store, m)
	default:
		err = requireEmpty(ctx, store)
	}
	// A token that may write but not restore must not leave a mark.
	if err == nil {
		err = o.requireRightToLoad(ctx)
	}
	if err != nil {
		return err
	}
	value, err := json.Marshal(restoreMark{m.Digest(), m.Cluster, m.Finished})
	if err == nil {
		_, err = store.PutWith(ctx, []byte(restoreKey), value, client.PutOptions{IfAbsent: true})
	}
	if errors.Is(err, ops.ErrGuard) {
		return errors.New("another restore has just begun")
	}
	return err
}

var (
	errNotEmpty        = errors.New("the cluster is not empty")
	errNothingToResume = errors.New("the cluster has no interrupted restore to resume: one has finished, or none began")
)

func requireEmpty(ctx context.Context, store *client.Client) error {
	for _, err := range store.Entries(ctx, ops.Scan{Limit: 1, KeysOnly: true}) {
		return cmp.Or(err, errNotEmpty)
	}
	return nil
}

// requireUntouched lets a restore be resumed that was interrupted before it wrote
// anything. That cluster is empty, is not the backup's source, and has finished
// no restore.
func (o operator) requireUntouched(ctx context.Context, store *client.Client, m *backup.Manifest) error {
	hosts, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
	if err != nil {
		return err
	}
	// The token of an absent key is zero only if the key was never deleted.
	watched, err := store.Do(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Watch, Key: []byte(restoreKey)}}})
	if err != nil {
		return err
	}
	if err = requireEmpty(ctx, store); errors.Is(err, errNotEmpty) || hosts.GetClusterId() == m.Cluster || watched.Results[0].N != 0 {
		return errNothingToResume
	}
	return err
}

// requireRightToLoad loads an empty part, which a host refuses as invalid only
// after it has admitted the caller.
func (o operator) requireRightToLoad(ctx context.Context) error {
	if err := o.loadPart(ctx, nil); !errors.Is(err, ops.ErrInvalid) {
		return err
	}
	return nil
}

func (o operator) loadPart(ctx context.Context, part []byte) error {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	_, err := remote.Call(ctx, o.pool, remote.FirstAttempt, func(ctx context.Context, c *connect.Client) (*rafthostv1.LoadResponse, error) {
		return rafthostv1connect.NewBackupServiceClient(c).Load(ctx, &rafthostv1.LoadRequest{Part: part})
	})
	return err
}

func (o operator) load(ctx context.Context, cmd *cobra.Command, dir string, m *backup.Manifest) error {
	progress := cmdline.NewCounter(cmd, "loading")
	defer func() { _ = progress.Finish() }()
	loads, ctx := errgroup.WithContext(ctx)
	loads.SetLimit(loadsInFlight)
	err := m.Read(dir, func(part []byte, keys int) error {
		loads.Go(func() error { return o.loadPart(ctx, part) })
		_ = progress.Add(keys)
		return ctx.Err()
	})
	return cmp.Or(loads.Wait(), err)
}
