package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// DirectoryID is the directory's own shard. The shards of spaces count up from
// 1, and named shards from 1,000,000,001, so shards made directly on the host
// should have ids above DirectoryID.
const DirectoryID shard.ID = directory.ID

const (
	defaultReplaceAfter = 5 * time.Minute
	defaultMaxMoves     = 8
	// maxReplicas is the most voters that a host lets a shard have.
	maxReplicas = 15
)

// Config describes one host of a cluster.
type Config struct {
	// Host configures the host. Named and the spaces' machines are added to its Machines.
	Host host.Config
	// Spaces are the cluster's key spaces, if it has any. Every host lists the same
	// kinds. One that the cluster was not founded with needs [Cluster.AddSpace].
	Spaces []Space
	// Replicas is how many voters each shard of a new cluster gets, or as many
	// as there are founders if they are fewer. The default is 3.
	Replicas int

	// ReplaceAfter is how long a host may be down before its replicas are made
	// anew on others. The default is 5 minutes, and a negative time means never.
	// Like MaxMoves, it counts on whichever host leads the directory.
	ReplaceAfter time.Duration
	// MaxMoves is how many shards placement moves at once. The default is 8.
	MaxMoves int
	// MinFreeBytes is the free space below which this host takes no replicas, hands its
	// leaderships over and is [Cluster.LowOnDisk]. Below half of it, the host falls behind
	// in the shards that can do without it. The default is a tenth of the disk, up to 1 GiB, and
	// a negative size means no bound.
	MinFreeBytes int64

	// Named has the state machines, by kind, of the shards that are created by name
	// through [Cluster.Names]. Every host lists the same kinds.
	Named map[string]shard.Factory
}

// A Space is a set of keys, in bytewise order, that is divided among shards of
// one kind of state machine.
type Space struct {
	// Kind names the space and its state machine.
	Kind string
	// Machine opens a replica's state machine. [RangeOf] tells it its keys.
	Machine shard.Factory
	// Splits are the keys, in rising order, at which the second and later shards
	// of a new cluster start. With none there is one shard.
	Splits []string
	// Oversized, unless nil, lets shards be split by size. Every ten seconds each
	// host calls it for the shards that belong there. It returns the key at which to
	// split the shard, or "" to leave it whole. Only the leader's host acts on that.
	// It should not wake the shard, as any request but ReadStale does.
	Oversized func(ctx context.Context, s host.Shard, keys router.Range) (string, error)
	// WrongRange reports whether a result or an answer is the state machine's refusal
	// of a key that it has split off, so that [Keys] can turn to the shard that has it.
	// If Kind is the name of a [shard.Kind], the default knows [router.ErrWrongRange].
	WrongRange func(result []byte) bool
	// Transactions, unless nil, lets the shards take part in [Keys.Transact]. The state machine must
	// keep the contract of package multishard, and report to this tracker. For package statedb, it is
	// what DB.Transactions returns.
	Transactions *multishard.Tracker
}

// RangeOf returns the range that a space's shard was created with.
func RangeOf(info shard.Info) (router.Range, error) {
	var p directorypb.Params
	if err := proto.Unmarshal(info.Params, &p); err != nil || p.Generation == 0 {
		return router.Range{}, fmt.Errorf("shard %d is not part of a key space", info.ID)
	}
	return router.Range{Start: string(p.Start), End: string(p.End), Shard: info.ID, Generation: p.Generation}, nil
}

// machines checks the configuration and returns every kind that the host runs.
func (cfg *Config) machines() (map[string]shard.Factory, error) {
	if cfg.Replicas < 0 || cfg.Replicas > maxReplicas {
		return nil, fmt.Errorf("a shard cannot have %d replicas: the limit is %d", cfg.Replicas, maxReplicas)
	}
	if cfg.MaxMoves < 0 {
		return nil, errors.New("MaxMoves cannot be negative")
	}
	spaces := []Space{{Kind: directory.Kind, Machine: directory.NewMachine}}
	for _, kinds := range []map[string]shard.Factory{cfg.Host.Machines, cfg.Named} {
		for kind, machine := range kinds {
			spaces = append(spaces, Space{Kind: kind, Machine: machine})
		}
	}
	machines := map[string]shard.Factory{}
	for _, s := range append(spaces, cfg.Spaces...) {
		switch {
		case s.Kind == "":
			return nil, errors.New("a key space needs a Kind, and any other state machine a name")
		case s.Machine == nil:
			return nil, fmt.Errorf("kind %q has no state machine", s.Kind)
		case machines[s.Kind] != nil:
			return nil, fmt.Errorf("kind %q is used twice", s.Kind)
		}
		previous := ""
		for _, key := range s.Splits {
			if key <= previous {
				return nil, fmt.Errorf("the splits of %q must rise, but %q follows %q", s.Kind, key, previous)
			}
			previous = key
		}
		machines[s.Kind] = s.Machine
	}
	return machines, nil
}
