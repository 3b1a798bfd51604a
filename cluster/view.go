package cluster

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	callMap  = "cluster.map"
	callNews = "cluster.news"
	// peersAsked is how many stored maps stand in for an unreachable directory.
	peersAsked = 3
)

// A view is one version of the directory, as a host uses it. It never changes.
type view struct {
	directory *directorypb.Directory
	maps      map[string]*router.Map
}

func newView(d *directorypb.Directory) (*view, error) {
	v := &view{d, map[string]*router.Map{}}
	for _, space := range d.Spaces {
		m, err := router.NewMap(d.Version, rangesOf(space))
		if err != nil {
			return nil, fmt.Errorf("key space %q: %w", space.Kind, err)
		}
		v.maps[space.Kind] = m
	}
	return v, nil
}

func rangesOf(space *directorypb.Space) []router.Range {
	ranges := make([]router.Range, len(space.Shards))
	for i, s := range space.Shards {
		ranges[i] = router.Range{
			Start: string(s.Start), Shard: shard.ID(s.Id), Generation: s.Generation, Hosts: hostIDs(s.Placement.GetVoters()),
		}
		if i > 0 {
			ranges[i-1].End = ranges[i].Start
		}
	}
	return ranges
}

func hostIDs(numbers []uint64) []shard.HostID { return convert[shard.HostID](numbers) }
func hostNumbers(ids []shard.HostID) []uint64 { return convert[uint64](ids) }

func convert[To, From ~uint64](from []From) []To {
	to := make([]To, len(from))
	for i, n := range from {
		to[i] = To(n)
	}
	return to
}

func (c *Cluster) version() uint64 {
	if v := c.view.Load(); v != nil {
		return v.directory.Version
	}
	return 0
}

// install adopts d if it is open and newer. It is stored before it is used, so
// a host that was ready is ready again after a crash.
func (c *Cluster) install(d *directorypb.Directory) error {
	c.installing.Lock()
	defer c.installing.Unlock()
	if !d.Open || d.Version <= c.version() {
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

func (c *Cluster) loadMap() error {
	d, err := readMap(c.mapPath)
	if d == nil {
		return err
	}
	v, err := newView(d)
	if err == nil {
		c.publish(v)
	}
	return err
}

func (c *Cluster) publish(v *view) {
	known := c.version()
	hint := func(id shard.ID, p *directorypb.Placement) {
		voters := p.GetVoters()
		if p.GetVersion() > known && len(voters) > 0 && !slices.Contains(voters, uint64(c.host.ID())) {
			c.host.Shard(id).Hint(shard.HostID(voters[uint64(id)%uint64(len(voters))]))
		}
	}
	hint(DirectoryID, v.directory.Placement)
	for _, space := range v.directory.Spaces {
		for _, s := range space.Shards {
			hint(shard.ID(s.Id), s.Placement)
		}
	}
	if c.view.Swap(v) == nil {
		close(c.ready)
	}
}

// A source answers a directorypb.Query.
type source func(ctx context.Context, query []byte) ([]byte, error)

// query returns an empty directory when the source has nothing newer.
func (c *Cluster) query(ctx context.Context, ask source) (*directorypb.Directory, error) {
	query, err := proto.Marshal(&directorypb.Query{NewerThan: c.version()})
	if err != nil {
		return nil, err
	}
	reply, err := ask(ctx, query)
	if err != nil {
		return nil, fmt.Errorf("reading the directory: %w", err)
	}
	d := &directorypb.Directory{}
	return d, proto.Unmarshal(reply, d)
}

func (c *Cluster) fetch(ctx context.Context, ask source) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	d, err := c.query(ctx, ask)
	if err != nil {
		return err
	}
	return c.install(d)
}

// refresh needs no quorum and wakes no shard.
func (c *Cluster) refresh(ctx context.Context) error {
	if c.fetch(ctx, c.host.Shard(DirectoryID).ReadStale) == nil {
		return nil
	}
	return c.fetchFromPeers(ctx)
}

func (c *Cluster) fetchFromPeers(ctx context.Context) error {
	peers := slices.DeleteFunc(c.liveHosts(), func(m host.Member) bool { return m.ID == c.host.ID() })
	rand.Shuffle(len(peers), func(i, j int) { peers[i], peers[j] = peers[j], peers[i] })
	var errs []error
	for _, peer := range peers[:min(len(peers), peersAsked)] {
		errs = append(errs, c.fetch(ctx, func(ctx context.Context, query []byte) ([]byte, error) {
			return c.host.Call(ctx, peer.ID, callMap, query)
		}))
	}
	return errors.Join(errs...)
}

func (c *Cluster) liveHosts() []host.Member {
	return slices.DeleteFunc(c.host.Members(), func(m host.Member) bool {
		return m.ID != c.host.ID() && (!m.Live || m.Removed)
	})
}

func (c *Cluster) serveMap(_ context.Context, _ shard.HostID, query []byte) ([]byte, error) {
	if v := c.view.Load(); v != nil {
		return answer(v.directory, query)
	}
	return nil, nil
}

// announce has the live hosts fetch this host's map, so that the caller can go on
// through any of them. One that misses this learns at its next refresh.
func (c *Cluster) announce(ctx context.Context) { c.tellAll(ctx, callNews, callTimeout/3) }

func (c *Cluster) serveNews(ctx context.Context, from shard.HostID, _ []byte) ([]byte, error) {
	return nil, c.fetch(ctx, func(ctx context.Context, query []byte) ([]byte, error) {
		return c.host.Call(ctx, from, callMap, query)
	})
}

func (c *Cluster) tellAll(ctx context.Context, name string, timeout time.Duration) {
	c.callAll(ctx, name, timeout, func([]byte) {})
}

// callAll calls every live host, and hands on the replies, concurrently.
func (c *Cluster) callAll(ctx context.Context, name string, timeout time.Duration, replied func([]byte)) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	each(ctx, c.liveHosts(), func(ctx context.Context, m host.Member) {
		if reply, err := c.host.Call(ctx, m.ID, name, nil); err == nil {
			replied(reply)
		}
	})
}

func (c *Cluster) command(ctx context.Context, command *directorypb.Command) ([]byte, error) {
	data, err := proto.Marshal(command)
	if err != nil {
		return nil, err
	}
	result, err := c.host.Shard(DirectoryID).Write(ctx, data)
	if err != nil {
		return nil, fmt.Errorf("writing to the directory: %w", err)
	}
	return result, nil
}
