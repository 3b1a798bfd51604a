package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
)

var hashicorpRaft = contender{"hashicorp/raft", func(ctx context.Context, _ *env, dir string, groups int) (system, error) {
	// Each idle leader sends to its followers once in this time, which slows only their applying.
	commitTimeout := min(time.Second, 50*time.Millisecond+time.Duration(groups)*5*time.Millisecond)
	c := &hashicorp{tallies: make(tallies, hostCount), commitTimeout: commitTimeout}
	for group := range groups {
		if err := c.addGroup(dir, group); err != nil {
			return nil, errors.Join(err, c.close())
		}
	}
	err := until(ctx, 10*time.Millisecond, func() error {
		for group, r := range c.leaders {
			if r.State() != raft.Leader {
				return fmt.Errorf("group %d has no leader", group)
			}
		}
		return nil
	})
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}}

// hashicorp has a listener and a Bolt file for each replica, as that library needs.
type hashicorp struct {
	tallies
	leaders, replicas []*raft.Raft
	closers           []io.Closer
	commitTimeout     time.Duration
}

func (c *hashicorp) addGroup(dir string, group int) error {
	var members raft.Configuration
	var transports [hostCount]*raft.NetworkTransport
	for i := range transports {
		t, err := raft.NewTCPTransportWithConfig("127.0.0.1:0", nil, &raft.NetworkTransportConfig{
			MaxPool: 3, Timeout: 10 * time.Second, Logger: hclog.NewNullLogger(),
		})
		if err != nil {
			return err
		}
		transports[i], c.closers = t, append(c.closers, t)
		members.Servers = append(members.Servers, raft.Server{ID: raft.ServerID(hostName(i)), Address: t.LocalAddr()})
	}
	for i, t := range transports {
		if err := c.addReplica(filepath.Join(dir, fmt.Sprint(hostName(i), group)), i, t, members); err != nil {
			return err
		}
	}
	// A shorter timeout starts an election at once, which spreads the leaders evenly.
	leader := c.replicas[group*hostCount+group%hostCount]
	c.leaders = append(c.leaders, leader)
	timers := leader.ReloadableConfig()
	timers.HeartbeatTimeout, timers.ElectionTimeout = hashicorpLease, hashicorpLease
	return leader.ReloadConfig(timers)
}

// hashicorpLease is long, so that a slow moment deposes nobody.
const hashicorpLease = 5 * time.Second

func (c *hashicorp) addReplica(path string, i int, t raft.Transport, members raft.Configuration) error {
	store, err := raftboltdb.New(raftboltdb.Options{
		Path: path, BoltOptions: &bbolt.Options{NoFreelistSync: true, FreelistType: bbolt.FreelistMapType},
	})
	if err != nil {
		return err
	}
	c.closers = append(c.closers, store)
	log, err := raft.NewLogCache(16384, store)
	if err != nil {
		return err
	}
	config := raft.DefaultConfig()
	config.LocalID, config.Logger = members.Servers[i].ID, hclog.NewNullLogger()
	config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = time.Minute, time.Minute, hashicorpLease
	config.CommitTimeout = c.commitTimeout
	// The largest batches that it allows, and no snapshots.
	config.MaxAppendEntries, config.BatchApplyCh, config.SnapshotThreshold = 1024, true, math.MaxUint64
	snapshots := raft.NewDiscardSnapshotStore()
	if err := raft.BootstrapCluster(config, log, store, snapshots, t, members); err != nil {
		return err
	}
	r, err := raft.NewRaft(config, hashicorpCounter{c.tallies[i].add()}, log, store, snapshots, t)
	if err == nil {
		c.replicas = append(c.replicas, r)
	}
	return err
}

func (c *hashicorp) close() (err error) {
	var stopping []raft.Future
	for _, r := range c.replicas {
		stopping = append(stopping, r.Shutdown())
	}
	for _, f := range stopping {
		err = errors.Join(err, f.Error())
	}
	for _, closer := range c.closers {
		err = errors.Join(err, closer.Close())
	}
	return err
}

func (c *hashicorp) client(slots int, _ bool) client {
	return hashicorpClient{c.leaders, make([]raft.ApplyFuture, slots)}
}

// hashicorpClient only writes: the library has no linearizable read of its own.
type hashicorpClient struct {
	leaders []*raft.Raft
	pending []raft.ApplyFuture
}

func (c hashicorpClient) submit(slot, group int, payload []byte) error {
	c.pending[slot] = c.leaders[group].Apply(payload, 0)
	return nil
}

func (c hashicorpClient) wait(slot int) error { return c.pending[slot].Error() }

type hashicorpCounter struct{ *count }

func (c hashicorpCounter) Apply(entry *raft.Log) any {
	if entry.Type == raft.LogCommand {
		c.Add(1)
	}
	return nil
}

func (c hashicorpCounter) ApplyBatch(entries []*raft.Log) []any {
	for _, entry := range entries {
		c.Apply(entry)
	}
	return make([]any, len(entries))
}

func (hashicorpCounter) Snapshot() (raft.FSMSnapshot, error) { return nil, errors.ErrUnsupported }

func (c hashicorpCounter) Restore(r io.ReadCloser) error { return c.restore(r) }
