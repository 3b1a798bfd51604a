package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/lifecycle"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// maxNameBytes is the longest that a shard's name may be.
const maxNameBytes = 255

var (
	// ErrInvalidName refuses a name that is not 1 to 255 bytes of UTF-8 without control characters.
	ErrInvalidName = errors.New("invalid name")
	// ErrNoName means that no shard has a name. Unlike [shard.ErrNotFound], it is never
	// the result of hosts being down.
	ErrNoName = lifecycle.ErrNoName
	// ErrNameTaken refuses to give a shard a name that another has.
	ErrNameTaken = lifecycle.ErrNameTaken
)

// Names creates, finds and deletes the shards of one kind by name, on any host. The cluster
// places them as it does those of a [Space]. Its calls wait for the cluster to be ready,
// and need level 2. [BindNames] gives it types.
//
// A name is 1 to 255 bytes of UTF-8 without control characters, and each kind has names of
// its own. A cluster has at most 1,000,000 named shards.
//
// Every host stores all the names, so those that it knows work without the directory's quorum.
type Names struct {
	cluster *Cluster
	kind    string
}

// Names returns the named shards of a kind, which is in [Config.Named] or among the host's
// own Machines. If it is not, every call on the result fails.
func (c *Cluster) Names(kind string) *Names { return &Names{c, kind} }

// NameOf returns the name that a shard was created with. An adopted shard has its own
// parameters instead.
func NameOf(info shard.Info) (string, error) {
	var p directorypb.Params
	if err := proto.Unmarshal(info.Params, &p); err != nil || p.Name == "" {
		return "", fmt.Errorf("shard %d was not created by name", info.ID)
	}
	return p.Name, nil
}

func (n *Names) check(names ...string) error {
	if !n.cluster.nameable[n.kind] {
		return fmt.Errorf("kind %q is not in Config.Named, so its shards cannot have names", n.kind)
	}
	if len(names) > lifecycle.MaxNames {
		return fmt.Errorf("a list of %d names is %w: the limit is %d", len(names), shard.ErrTooLarge, lifecycle.MaxNames)
	}
	for _, name := range names {
		switch {
		case name == "" || len(name) > maxNameBytes:
			return fmt.Errorf("%w: it has %d bytes, and must have from 1 to %d", ErrInvalidName, len(name), maxNameBytes)
		case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
			return fmt.Errorf("%w %q: it must be UTF-8 without control characters", ErrInvalidName, name)
		}
	}
	return nil
}

// Create returns the shard of each name, and first creates those that do not exist. However
// many callers race, a name gets one shard. Many names in one call share their syncs.
//
// It needs the directory's quorum, and for a new shard a majority of the cluster's hosts. After
// a [shard.ErrOutcomeUnknown] some shards may exist, or the cluster may yet finish them by
// itself. After any other error this call has made none.
func (n *Names) Create(ctx context.Context, names ...string) ([]shard.ID, error) {
	if err := n.check(names...); err != nil {
		return nil, err
	}
	return n.cluster.lifecycle.Create(ctx, n.kind, names, nil)
}

// Find returns the shard that has a name, or an [ErrNoName].
//
// For a name that this host knows, it asks nobody. So on a host that was down or cut off during
// a Delete, it can return the deleted shard for a few seconds. Requests to that shard fail with
// [shard.ErrNotFound], and [Names.Do] then looks again. For any other name it needs the
// directory's quorum.
func (n *Names) Find(ctx context.Context, name string) (shard.ID, error) {
	if err := n.check(name); err != nil {
		return 0, err
	}
	return n.cluster.lifecycle.Find(ctx, n.kind, name)
}

// findOrCreate is Find, but creates a shard that does not exist.
func (n *Names) findOrCreate(ctx context.Context, name string) (shard.ID, error) {
	if id := n.cluster.directory.Names.ReadyID(n.kind, name); id != 0 && n.cluster.nameable[n.kind] {
		return id, nil
	}
	ids, err := n.Create(ctx, name)
	if err != nil {
		return 0, err
	}
	return ids[0], nil
}

// List returns the names in bytewise order, from this host's copy. That has every change whose
// call returned while this host was up, and catches up on others within a few seconds.
func (n *Names) List(ctx context.Context) ([]string, error) {
	if err := n.check(); err != nil {
		return nil, err
	}
	if err := n.cluster.lifecycle.Ready(ctx); err != nil {
		return nil, err
	}
	if n.cluster.Restoring() {
		return nil, ErrRestoring
	}
	var names []string
	for _, r := range n.cluster.directory.Names.All() {
		if r.Kind == n.kind && r.State == directory.Ready {
			names = append(names, r.Name)
		}
	}
	slices.Sort(names)
	return names, nil
}

// Delete removes the shards that have the names, with their data, as [host.Host.Remove] does.
// A name that no shard has is no error. Once it returns, a name can be created again, and
// then stands for a new, empty shard with another ID.
//
// It needs the directory's quorum. After a [shard.ErrOutcomeUnknown] the cluster may finish it by itself.
func (n *Names) Delete(ctx context.Context, names ...string) error {
	if err := n.check(names...); err != nil {
		return err
	}
	return n.cluster.lifecycle.Delete(ctx, n.kind, names)
}

// Adopt gives a name to a shard of this kind that [host.Host.Create] made, and has the cluster
// place it from then on. It keeps its ID, parameters and data. Adopt is safe to repeat, and
// needs the quorums of the shard and of the directory.
//
// The error is an [ErrNameTaken] if another shard has the name, and a [shard.ErrIDTaken] if
// the shard has another.
func (n *Names) Adopt(ctx context.Context, name string, id shard.ID) error {
	if err := n.check(name); err != nil {
		return err
	}
	return n.cluster.lifecycle.Adopt(ctx, n.kind, name, id)
}

// Do runs a request on the shard that has a name, or returns an [ErrNoName]. If the
// request finds that shard deleted, and had no effect, it runs again on any that has the name now.
func (n *Names) Do(ctx context.Context, name string, request func(ctx context.Context, s host.Shard) error) error {
	return n.do(ctx, name, n.Find, request)
}

func (n *Names) do(ctx context.Context, name string, find func(context.Context, string) (shard.ID, error), request func(context.Context, host.Shard) error) error {
	for {
		id, err := find(ctx, name)
		if err != nil {
			return err
		}
		err = request(ctx, n.cluster.host.Shard(id))
		if !errors.Is(err, shard.ErrNotFound) || errors.Is(err, shard.ErrOutcomeUnknown) || ctx.Err() != nil {
			return err
		}
		if failure := n.cluster.directory.Sync(ctx); failure != nil {
			return fmt.Errorf("shard %d is gone, and no other is known to be named %q: %w", id, name, failure)
		}
		if n.cluster.directory.Placement(id) != nil {
			return err
		}
	}
}
