package commands

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/operator/backup"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

func backupCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "backup DIR", Short: "Copy the cluster's data into a new folder, while it serves", Args: cobra.ExactArgs(1)}
	cmd.Long = cmd.Short + `.

The backup is of one instant. To find one, the hosts hold up writes for a moment.
Until 'upgrade finish', the shards are instead copied at different times.`
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		hosts, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
		if err != nil {
			return err
		}
		if !isStore(hosts) {
			return o.backUpApplication(ctx, cmd, args[0])
		}
		if err := o.requireNoRestore(ctx); err != nil {
			return err
		}
		progress := cmdline.NewCounter(cmd, "copying")
		if hosts.GetLevel() > 1 {
			return o.backUpInstant(ctx, cmd, args[0], hosts.GetClusterId(), progress)
		}
		d := &dumper{operator: o, hosts: hosts.GetHosts(), bySlot: map[int]shardReport{}}
		m, err := backup.Write(args[0], hosts.GetClusterId(), func(slot int, restart func() (io.Writer, error)) (uint64, uint64, error) {
			return d.dump(ctx, slot, restart)
		}, func(f backup.File) { _ = progress.Add64(f.Keys) })
		if _ = progress.Finish(); err != nil {
			return err
		}
		return printBackup(cmd, "backed up", m)
	})
}

func printBackup(cmd *cobra.Command, done string, m *backup.Manifest) error {
	keys, size := m.Totals()
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "%s %s from %s (%s)\n", done, cmdline.Count(int(keys), "key"), cmdline.Count(len(m.Files), "shard"), cmdline.ByteSize(uint64(size)))
	return err
}

// backupAttempts is how many times a backup of one instant begins before it gives up.
const backupAttempts = 5

// backUpInstant reads all the shards through one host. If that fails, it starts again at a new instant.
func (o operator) backUpInstant(ctx context.Context, cmd *cobra.Command, dir, cluster string, progress *progressbar.ProgressBar) error {
	var dumps *remote.Dumps
	receive := func(w io.Writer) (err error) {
		if dumps == nil {
			addr, err := o.reach(ctx)
			if err != nil {
				return err
			}
			if dumps, err = remote.OpenDumps(ctx, o.pool, addr, o.timeout); err != nil {
				return err
			}
		}
		if err = dumps.Next(); err == nil {
			_, err = io.Copy(w, dumps)
		}
		return err
	}
	attempts := 0
	m, err := backup.WriteInstant(dir, cluster, func(slot int, restart func() (io.Writer, error)) (uint64, uint64, error) {
		w, err := restart()
		if err == nil {
			err = receive(w)
		}
		if err == nil {
			return dumps.Shard, dumps.Index, nil
		}
		if dumps != nil {
			dumps.Close()
		}
		// A host that is silent from the start waits for a quorum, and another would too.
		failure, answered := errors.AsType[apiconv.RemoteError](err)
		_, local := errors.AsType[*fs.PathError](err)
		if dumps, attempts = nil, attempts+1; local || answered && !failure.Temporary() || !answered && slot == 0 || attempts == backupAttempts {
			return 0, 0, err
		}
		return 0, 0, cmp.Or(remote.Pause(ctx, attempts), backup.ErrStartAgain)
	}, func(f backup.File) { _ = progress.Add64(f.Keys) })
	if _ = progress.Finish(); dumps != nil {
		defer dumps.Close()
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "the backup is of one instant, for which writes were held up for %v\n", dumps.Held.Round(100*time.Microsecond))
	return printBackup(cmd, "backed up", m)
}

// A dumper is for level 1. It finds, for each shard, a host that can dump it.
type dumper struct {
	operator
	hosts  []*rafthostv1.Host
	bySlot map[int]shardReport
}

// dump keeps trying for the timeout, not counting the time for which data flows.
func (d *dumper) dump(ctx context.Context, slot int, restart func() (io.Writer, error)) (id, index uint64, err error) {
	var failedAt time.Time
	for attempt := 0; ; attempt++ {
		last := errors.New("no shard is listed as starting there")
		if s, listed := d.bySlot[slot]; listed && s.missingQuorum() != nil {
			last = s.missingQuorum()
		} else if listed {
			for _, addr := range d.addresses(s) {
				w, err := restart()
				if err != nil {
					return 0, 0, err
				}
				var local *fs.PathError
				if index, last = d.receive(ctx, addr, s.ID, w); last == nil || errors.As(last, &local) {
					return s.ID, index, last
				}
			}
		}
		if failedAt = cmp.Or(failedAt, time.Now()); attempt > 1 && time.Since(failedAt) > d.timeout {
			return 0, 0, last
		}
		s, err := d.survey(ctx, nil)
		if err := cmp.Or(err, remote.Pause(ctx, attempt)); err != nil {
			return 0, 0, err
		}
		for _, listed := range s.shards {
			if listed.Slots != nil {
				d.bySlot[int(listed.Slots[0])] = listed
			}
		}
	}
}

// addresses lists where to ask: the leader, the other replicas that answer, and
// then the endpoints, for a client that cannot reach the hosts' own addresses.
func (d *dumper) addresses(s shardReport) []string {
	var list []string
	for _, h := range d.hosts {
		if h.GetName() == s.Leader {
			list = slices.Insert(list, 0, h.GetApiAddress())
		} else if slices.ContainsFunc(s.Replicas, func(r replicaReport) bool { return r.Host == h.GetName() && r.Reachable }) {
			list = append(list, h.GetApiAddress())
		}
	}
	return append(list, d.pool.Endpoints()...)
}

// receive gives up on a host that is silent for the timeout.
func (d *dumper) receive(ctx context.Context, addr string, id uint64, w io.Writer) (uint64, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(d.timeout, cancel)
	defer silence.Stop()
	stream, err := rafthostv1connect.NewBackupServiceClient(d.pool.Client(addr)).Dump(ctx, &rafthostv1.DumpRequest{Shard: id})
	if err != nil {
		return 0, apiconv.FromConnect(addr, err)
	}
	defer func() { _ = stream.Close() }() // the last message says whether the dump is whole
	for {
		res, err := stream.Receive()
		if err != nil && !silence.Stop() {
			return 0, fmt.Errorf("%s sent nothing of shard %d for %v; it may have no quorum", addr, id, d.timeout)
		} else if err != nil {
			return 0, apiconv.FromConnect(addr, err)
		}
		if _, err := w.Write(res.GetData()); err != nil || res.GetIndex() != 0 {
			return res.GetIndex(), err
		}
		silence.Reset(d.timeout)
	}
}
