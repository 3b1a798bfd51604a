package directory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/shard"
)

const (
	callMap  = "cluster.map"
	callNews = "cluster.news"
	// peersAsked is how many stored maps stand in for an unreachable directory.
	peersAsked = 3
)

// A Client is one host's access to the directory, and its stored copy of it.
type Client struct {
	host    *host.Host
	log     *slog.Logger
	mapPath string
	// Names is this host's copy of the records.
	Names *Names

	syncs, announcements sharedRun

	view       atomic.Pointer[View]
	installing sync.Mutex
	ready      chan struct{} // It is closed once view is set.
	// NotReady is why the last attempt to get a first view failed.
	NotReady atomic.Pointer[error]
}

// NewClient loads the copy that is stored in dir, if any, and serves it to peers.
func NewClient(h *host.Host, log *slog.Logger, dir string) *Client {
	c := &Client{host: h, log: log, mapPath: filepath.Join(dir, mapName), ready: make(chan struct{})}
	c.Names, c.syncs.turn, c.announcements.turn = openNames(dir, log), make(chan struct{}, 1), make(chan struct{}, 1)
	d, err := readMap(c.mapPath)
	if d != nil {
		var v *View
		if v, err = newView(d); err == nil {
			c.publish(v)
		}
	}
	if err != nil {
		log.Warn("The stored map of shards is unusable; fetching it again", "file", c.mapPath, "error", err)
	}
	h.Handle(callMap, c.serveMap)
	h.Handle(callNews, func(ctx context.Context, from shard.HostID, _ []byte) ([]byte, error) {
		return nil, c.fetchFrom(ctx, from)
	})
	h.Handle(callReplica, func(ctx context.Context, _ shard.HostID, query []byte) ([]byte, error) {
		return h.Shard(ID).ReadStale(ctx, query)
	})
	return c
}

// View returns this host's copy of the directory, or nil if it has none yet.
func (c *Client) View() *View { return c.view.Load() }

// Version returns the view's version, or zero.
func (c *Client) Version() uint64 {
	if v := c.View(); v != nil {
		return v.State.Version
	}
	return 0
}

// Install adopts d if it is open and newer. It is stored before it is used, so
// a host that was ready is ready again after a crash.
func (c *Client) Install(d *directorypb.Directory) error {
	c.installing.Lock()
	defer c.installing.Unlock()
	if !d.Open || d.Version <= c.Version() {
		return nil
	}
	v, err := newView(d)
	if err != nil {
		return err
	}
	if err := writeMap(c.mapPath, d); err != nil {
		return fmt.Errorf("storing the map of shards: %w", err)
	}
	c.publish(v)
	return nil
}

func (c *Client) publish(v *View) {
	known := c.Version()
	for id, p := range (Listing{View: v}).Placements() {
		if p.GetVersion() > known {
			c.hint(id, p)
		}
	}
	if c.view.Swap(v) == nil {
		close(c.ready)
	}
}

func (c *Client) hint(id shard.ID, p *directorypb.Placement) {
	if voters := p.GetVoters(); len(voters) > 0 && !slices.Contains(voters, uint64(c.host.ID())) {
		c.host.Shard(id).Hint(shard.HostID(voters[uint64(id)%uint64(len(voters))]))
	}
}

// Changes returns a number that rises whenever the view or the names change.
func (c *Client) Changes() uint64 { return c.Version() + c.Names.Version() }

// List returns the view, which must exist, with every record.
func (c *Client) List() Listing {
	// In this order, the shards of a space that is being added can be missed but not listed twice.
	v := c.View()
	return Listing{v, slices.DeleteFunc(c.Names.All(), func(r *directorypb.Record) bool { return v.placements[shard.ID(r.Id)] != nil })}
}

// Placement returns where a shard that is in use is wanted, or nil. The view must exist.
func (c *Client) Placement(id shard.ID) *directorypb.Placement {
	if r := c.Names.ByID(id); r.GetState() == Ready {
		return r.Placement
	}
	return c.View().placements[id]
}

// Load returns how many replicas are wanted on a host. The view must exist.
func (c *Client) Load(id shard.HostID) int { return c.View().load[id] + c.Names.load(id) }

// A source answers a directorypb.Query.
type source func(ctx context.Context, query []byte) ([]byte, error)

// ask returns an empty directory when the source has nothing newer.
func (from source) ask(ctx context.Context, q *directorypb.Query) (*directorypb.Directory, error) {
	query, err := proto.Marshal(q)
	if err != nil {
		return nil, err
	}
	reply, err := from(ctx, query)
	if err != nil {
		return nil, fmt.Errorf("reading the directory: %w", err)
	}
	d := &directorypb.Directory{}
	return d, proto.Unmarshal(reply, d)
}

// update brings the names, and then the view, up to what a source has.
func (c *Client) update(ctx context.Context, from source) error {
	var fresh *table // It replaces the names once it is complete.
	for {
		var known *directorypb.Directory
		if v := c.View(); v != nil {
			known = v.State
		}
		q := &directorypb.Query{NewerThan: known.GetVersion()}
		if fresh != nil {
			q.Names = fresh.position()
		} else if c.host.Level() > level.First {
			q.Names = c.Names.position()
		}
		d, err := from.ask(ctx, q)
		if err != nil {
			return err
		}
		page := d.Names
		if d.Names = nil; page.GetWhole() {
			fresh = newTable()
		}
		switch {
		case fresh != nil && page == nil:
			return errors.New("reading the directory: the replica that answered is behind the one before")
		case fresh != nil:
			if fresh.merge(page); !page.More {
				c.Names.replace(fresh)
			}
		case page != nil:
			c.Names.merge(page)
			for _, r := range page.List {
				c.hint(shard.ID(r.Id), r.Placement)
			}
		}
		if !page.GetMore() {
			return c.Install(completed(d, known))
		}
	}
}

// fetch is update, with the timeout of a call for each answer.
func (c *Client) fetch(ctx context.Context, from source) error {
	return c.update(ctx, func(ctx context.Context, query []byte) ([]byte, error) {
		ctx, cancel := context.WithTimeout(ctx, peers.CallTimeout)
		defer cancel()
		return from(ctx, query)
	})
}

// Read returns the directory as its quorum has it, without the names, or an empty one if
// the view is as new.
func (c *Client) Read(ctx context.Context) (*directorypb.Directory, error) {
	return source(c.host.Shard(ID).Read).ask(ctx, &directorypb.Query{NewerThan: c.Version()})
}

// FetchLatest updates the view by a linearizable read, within the timeout of a call.
func (c *Client) FetchLatest(ctx context.Context) error { return c.fetch(ctx, c.host.Shard(ID).Read) }

// FetchStale updates the view from any one replica of the directory.
func (c *Client) FetchStale(ctx context.Context) error {
	return c.fetch(ctx, c.host.Shard(ID).ReadStale)
}

// Refresh looks for a newer view. It needs no quorum and wakes no shard.
func (c *Client) Refresh(ctx context.Context) error {
	if c.FetchStale(ctx) == nil {
		return nil
	}
	return c.FetchFromPeers(ctx)
}

// FetchFromPeers updates the view from the stored copies of a few peers.
func (c *Client) FetchFromPeers(ctx context.Context) error {
	others := slices.DeleteFunc(peers.Live(c.host), func(m host.Member) bool { return m.ID == c.host.ID() })
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	var errs []error
	for _, peer := range others[:min(len(others), peersAsked)] {
		errs = append(errs, c.fetchFrom(ctx, peer.ID))
	}
	return errors.Join(errs...)
}

func (c *Client) serveMap(_ context.Context, _ shard.HostID, query []byte) ([]byte, error) {
	if v := c.View(); v != nil {
		return answer(v.State, c.Names.changes, query)
	}
	return nil, nil
}

// Announce has the live hosts fetch this host's map, so that the caller can go on
// through any of them. One that misses this learns at its next refresh.
func (c *Client) Announce(ctx context.Context) {
	_ = c.announcements.do(ctx, func() error { // it fails only with ctx
		peers.CallAll(ctx, c.host, callNews, peers.CallTimeout/3, func([]byte) {})
		return ctx.Err()
	})
}

func (c *Client) fetchFrom(ctx context.Context, peer shard.HostID) error {
	return c.fetch(ctx, func(ctx context.Context, query []byte) ([]byte, error) { return c.host.Call(ctx, peer, callMap, query) })
}

// Sync gives this host the directory as it is now, which takes its quorum.
func (c *Client) Sync(ctx context.Context) error {
	if _, err := c.Await(ctx); err != nil {
		return err
	}
	return c.syncs.do(ctx, func() error { return c.update(ctx, c.host.Shard(ID).Read) })
}

// Await waits until this host has a view.
func (c *Client) Await(ctx context.Context) (*View, error) {
	if v := c.View(); v != nil {
		return v, nil
	}
	select {
	case <-c.ready:
		return c.View(), nil
	case <-c.host.Done():
		return nil, cmp.Or(c.host.Err(), shard.ErrClosed)
	case <-ctx.Done():
		if cause := c.NotReady.Load(); cause != nil {
			return nil, fmt.Errorf("the cluster is not ready: %w (%s)", ctx.Err(), (*cause).Error())
		}
		return nil, fmt.Errorf("the cluster is not ready: %w", ctx.Err())
	}
}

// Policy returns the view's policy, or nil.
func (c *Client) Policy() *directorypb.Policy {
	if v := c.View(); v != nil {
		return v.State.Policy
	}
	return nil
}
