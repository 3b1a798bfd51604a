// Package recovery rebuilds a daemon's data directory after its cluster has lost a
// quorum for good.
//
// It builds the whole new directory in a scratch folder, and runs a host there
// with no network. So the plan is what really happened, and whatever can go wrong
// does so before anything is replaced.
package recovery

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// electionTimeout is short, since a lone voter has nobody to wait for.
const electionTimeout = 200 * time.Millisecond

// A Report says what a recovery did, or would do.
type Report struct {
	// Host is the survivor's name, and LeftBehind those of the old cluster's others.
	Host       string   `json:"host"`
	LeftBehind []string `json:"left_behind"`
	// Needed is false if the host is the only member of everything already.
	Needed bool    `json:"needed"`
	Shards []Shard `json:"shards"`
	// Failures says why replicas were dropped.
	Failures []string `json:"failures"`
	// Settled lists the transactions across shards that were in doubt.
	Settled []Settled `json:"settled"`
	// Replicas is the replication factor that the new cluster grows to.
	Replicas int `json:"replicas"`
	// Kept is the old data directory, once the recovery is done.
	Kept string `json:"kept,omitempty"`
	// Resumed is set, with only Kept, if an interrupted recovery was finished.
	Resumed bool `json:"resumed,omitempty"`
}

// Settled is what became of a transaction in one shard that had voted for it.
type Settled struct {
	Transaction string   `json:"transaction"`
	Shard       shard.ID `json:"shard"`
	// Keys are the first few that it had locked there.
	Keys      []string `json:"keys"`
	Committed bool     `json:"committed"`
}

// A Shard is one shard of the new cluster.
type Shard struct {
	ID    shard.ID `json:"id"`
	Slots [2]int   `json:"slots"`
	// Lost marks a new, empty shard for slots of which the host had no replica.
	Lost bool `json:"lost"`
	// Voters were those of either side. A lost shard has none, and nor has the
	// child of a split that the host had yet to apply.
	Voters []string `json:"voters"`
	// LastIndex is where the host's log ended. Unconfirmed counts the entries at
	// its end that the host did not know to be committed.
	LastIndex   uint64 `json:"last_index"`
	Unconfirmed uint64 `json:"unconfirmed"`
}

// Run plans the recovery of a stopped host's directory, and with accept carries
// it out.
func Run(ctx context.Context, dir string, accept bool, log *slog.Logger) (_ *Report, err error) {
	if !datadir.Has(dir, datadir.Identity) && !datadir.Has(dir, datadir.Recovering) && !datadir.Has(dir, datadir.Log) {
		return nil, fmt.Errorf("%s is not a host's data directory: give the --dir of the host that survived", dir)
	}
	unlock, err := vfs.LockDir(dir)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, unlock()) }()
	if accept && datadir.Has(dir, datadir.Recovering) {
		kept, err := exchange(vfs.OS, dir)
		return &Report{Needed: true, Kept: kept, Resumed: true}, err
	}
	stored, err := datadir.Check(dir, "")
	if err != nil {
		return nil, err
	} else if stored == nil {
		return nil, fmt.Errorf("%s is empty: give the --dir of the host that survived", dir)
	}
	scratch := filepath.Join(dir, scratchName)
	if err := os.RemoveAll(scratch); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	report, err := build(ctx, stored, dir, filepath.Join(scratch, newName), log)
	if err != nil {
		return nil, fmt.Errorf("%s is unchanged: %w", dir, err)
	}
	if accept && report.Needed {
		if err := requireOneMount(dir, scratch); err != nil {
			return nil, fmt.Errorf("%s is unchanged: %w", dir, err)
		}
		report.Kept, err = exchange(vfs.OS, dir)
	}
	return report, err
}

// build writes the new data directory, and reads nothing but files of the old.
func build(ctx context.Context, stored *datadir.Stored, from, to string, log *slog.Logger) (_ *Report, err error) {
	were, err := datadir.ForceNewCluster(from, to, cluster.DirectoryID)
	if err != nil {
		return nil, err
	}
	for _, name := range []string{datadir.Map, datadir.Names} {
		if err := datadir.CopyFile(filepath.Join(from, name), filepath.Join(to, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	if err := datadir.Clone(filepath.Join(from, datadir.Store), filepath.Join(to, datadir.Store), cloneStoreFile); err != nil {
		return nil, err
	}
	db, err := kv.OpenDB(filepath.Join(to, datadir.Store), kv.Config{Logger: log, SplitBytes: -1})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	space, err := db.Space(1)
	if err != nil {
		return nil, err
	}
	self := stored.Self
	nowhere, err := memory.NewNetwork().Listen(self.Addr)
	if err != nil {
		return nil, err
	}
	c, outcome, err := db.Recover(ctx, cluster.Config{
		Host:   host.Config{Name: self.Name, Dir: to, Transport: nowhere, Labels: self.Labels, ElectionTimeout: electionTimeout, Logger: log},
		Spaces: []cluster.Space{space},
	})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.Host().Err(), c.Close()) }()
	report := describe(stored, were, c, outcome)
	if !slices.ContainsFunc(report.Shards, func(s Shard) bool { return !s.Lost }) {
		return nil, fmt.Errorf("host %q has no sound replica of any shard: recover from another host, or restore a backup", self.Name)
	}
	return report, nil
}

// cloneStoreFile shares the tables, which never change, so that the copy takes
// neither time nor room.
func cloneStoreFile(from, to string) error {
	if filepath.Ext(from) == ".sst" {
		return os.Link(from, to)
	}
	return datadir.CopyFile(from, to)
}

func describe(stored *datadir.Stored, were []shard.Status, c *cluster.Cluster, outcome cluster.Recovery) *Report {
	self, lost := stored.Self, outcome.Lost[kv.Kind]
	r := &Report{Host: self.Name, Replicas: c.Replicas(), LeftBehind: []string{}, Failures: []string{}, Settled: []Settled{}}
	names := map[shard.HostID]string{}
	for _, m := range stored.Members {
		names[m.ID] = m.Name
		if m.ID != self.ID && !m.Removed {
			r.LeftBehind = append(r.LeftBehind, m.Name)
		}
	}
	voters, was := map[shard.ID][]string{}, map[shard.ID]shard.Status{}
	for _, s := range were {
		was[s.ID] = s
		for _, v := range slices.Concat(s.Membership.Voters, s.Membership.Outgoing) {
			voters[s.ID] = append(voters[s.ID], names[v])
			r.Needed = r.Needed || v != self.ID
		}
		slices.Sort(voters[s.ID])
	}
	_, hadDirectory := was[cluster.DirectoryID]
	r.Needed = r.Needed || self.Removed || !hadDirectory || len(r.LeftBehind)+len(lost) > 0
	for _, s := range outcome.Failed {
		r.Failures = append(r.Failures, s.Failure)
	}
	for _, d := range outcome.Settled {
		s := Settled{Transaction: d.ID, Shard: d.Shard, Committed: d.Committed}
		for _, key := range d.Keys {
			s.Keys = append(s.Keys, string(key))
		}
		r.Settled = append(r.Settled, s)
	}
	for _, keys := range c.Keys(kv.Kind).Map().Ranges("", "") {
		id := keys.Shard
		s := Shard{ID: id, Voters: append([]string{}, slices.Compact(voters[id])...), LastIndex: was[id].Last, Unconfirmed: was[id].Last - was[id].Commit}
		s.Slots[0], s.Slots[1] = ops.SlotSpan(keys.Start, keys.End)
		s.Lost = slices.ContainsFunc(lost, func(l router.Range) bool { return l.Shard == id })
		r.Shards = append(r.Shards, s)
	}
	return r
}
