package host

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// A Member is a host that belongs, or belonged, to the cluster.
type Member struct {
	// ID is the identity of its data directory.
	ID shard.HostID
	// Name is its [Config.Name].
	Name string
	// Addr is the address that its peers dial.
	Addr string
	// Labels are its [Config.Labels], as of its latest start.
	Labels map[string]string
	// Live reports whether this host has heard from it within the election timeout,
	// and can reach it at Addr. This host itself is live unless its peers answer it and
	// none can dial it.
	Live bool
	// Removed reports that it was expelled, or that a new host took over its name.
	Removed bool
	// Resigned reports that it has called [Host.Resign], and is about to stop.
	Resigned bool
	// Version is that of its program's main module, and MaxLevel and AppVersion are
	// from its [Config], as of its latest start. They are "", 1 and 0 for a host of
	// the first release, and for one that this host has heard of only through such.
	Version              string
	MaxLevel, AppVersion uint32
	// MinLevel is the level that a program must support to open its directory. It is
	// above [Host.Level] only if [Host.FinishUpgrade] is under way or failed half way.
	MinLevel uint32
}

// ID returns the identity of the host's data directory.
func (h *Host) ID() shard.HostID { return h.mesh.ID() }

// ClusterID returns the cluster's identity, or zero until the host is ready.
func (h *Host) ClusterID() uint64 { return h.mesh.ClusterID() }

// Founders returns the hosts that founded the cluster, in the order of their
// names, or nil until the host is ready. It never changes after that.
func (h *Host) Founders() []shard.HostID { return h.mesh.Founders() }

// Members lists every host ever known, this one included, by name. Hosts pass the
// list among themselves and store it, so it needs no quorum.
func (h *Host) Members() []Member {
	var all []Member
	for _, m := range h.mesh.Members() {
		all = append(all, Member{
			ID: m.ID, Name: m.Name, Addr: m.Addr, Labels: m.Labels,
			Live: !m.Removed && h.engine.Live(m.ID) && h.mesh.Reachable(m.ID), Removed: m.Removed, Resigned: h.engine.Resigned(m.ID),
			Version: m.Release, MaxLevel: m.Supports.Level, AppVersion: m.Supports.App, MinLevel: m.Promised.Level,
		})
	}
	return all
}

// Lookup returns the host that now has a name, or a [shard.ErrUnknownHost].
func (h *Host) Lookup(name string) (Member, error) {
	for _, m := range h.Members() {
		if m.Name == name && !m.Removed {
			return m, nil
		}
	}
	return Member{}, fmt.Errorf("%w %q", shard.ErrUnknownHost, name)
}

// Expel bars a host from the cluster for good. It does not change any shard's
// members: move the host's replicas away first.
func (h *Host) Expel(id shard.HostID) error { return h.mesh.Expel(id) }

// roster maps every host ever known to whether it still belongs.
func (h *Host) roster() map[shard.HostID]bool {
	roster := make(map[shard.HostID]bool)
	for _, m := range h.mesh.Members() {
		roster[m.ID] = !m.Removed
	}
	return roster
}

// awaitRoster is roster, but gives news of hosts that have only just joined an
// election timeout to arrive.
func (h *Host) awaitRoster(ctx context.Context, hosts []shard.HostID) (roster map[shard.HostID]bool) {
	ctx, cancel := context.WithTimeout(ctx, h.config.ElectionTimeout)
	defer cancel()
	_ = h.poll(ctx, func() (bool, error) { // the caller names whichever is still unknown
		roster = h.roster()
		return !slices.ContainsFunc(hosts, func(id shard.HostID) bool { _, known := roster[id]; return !known }), nil
	})
	return roster
}

// withNames replaces hosts' identities by their names in an error's text.
func (h *Host) withNames(err error) error {
	if err == nil {
		return nil
	}
	var pairs []string
	for _, m := range h.mesh.Members() {
		pairs = append(pairs, m.ID.String(), m.Name)
	}
	return &codec.RemoteError{Text: strings.NewReplacer(pairs...).Replace(err.Error()), Cause: err}
}

// applicationCalls keeps the application's names for calls apart from the host's own.
const applicationCalls = "app/"

// libraryPrefixes begin the names under which this module's other packages use
// [Host.Handle].
var libraryPrefixes = []string{"admin.", "cluster.", "kv.", "observe."}

func isLibraryCall(name string) bool {
	name, throughHandle := strings.CutPrefix(name, applicationCalls)
	return !throughHandle || slices.ContainsFunc(libraryPrefixes, func(p string) bool { return strings.HasPrefix(name, p) })
}

// Handle serves [Host.Call] under a name, in place of any earlier handler. Names
// that begin with "admin.", "cluster.", "kv." or "observe." are the library's.
func (h *Host) Handle(name string, fn func(ctx context.Context, from shard.HostID, request []byte) ([]byte, error)) {
	h.mesh.Handle(applicationCalls+name, fn)
}

// Call runs a handler on a host, which may be this one, over the cluster's own
// connections. It is for control traffic: a request or a reply is at most 64 MiB.
// It does not retry, and only the text of a handler's error comes back.
//
// From level 2, the handler's context holds the OpenTelemetry span context of ctx, so its
// spans and its requests to shards join the caller's trace.
//
// Calls wait once 256 are in flight to one host, except that a handler with fewer
// than four may still be sent small requests. The library's own calls have a
// separate bound, so the application's never hold them up.
func (h *Host) Call(ctx context.Context, to shard.HostID, name string, request []byte) ([]byte, error) {
	return h.mesh.Call(ctx, to, applicationCalls+name, request)
}
