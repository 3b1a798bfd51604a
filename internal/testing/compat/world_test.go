package compat

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"testing"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// A notebook is an embedder's state machine in memory. The fixtures hold its
// commands and snapshots, so it must keep its fields.
type notebook struct {
	Keys  router.Range
	Pages map[string]string
}

type note struct{ Title, Text string }

var notebooks = shard.InMemory("notebook", &notebook{Pages: map[string]string{}})

func (n *notebook) Init(info shard.Info) { n.Keys, _ = cluster.RangeOf(info) }

func (n *notebook) Apply(c note, _ shard.Stamp) (int, error) {
	if !n.Keys.Contains(c.Title) {
		return 0, router.ErrWrongRange
	}
	n.Pages[c.Title] += c.Text
	return len(n.Pages[c.Title]), nil
}

func (n *notebook) Query(title string) (string, error) {
	if !n.Keys.Contains(title) {
		return "", router.ErrWrongRange
	}
	return n.Pages[title], nil
}

func (n *notebook) Split(child shard.Info) (*notebook, error) {
	keys, err := cluster.RangeOf(child)
	if err != nil || keys.Generation <= n.Keys.Generation {
		return nil, err
	}
	part := &notebook{Keys: keys, Pages: map[string]string{}}
	for title, text := range n.Pages {
		if keys.Contains(title) {
			part.Pages[title] = text
			delete(n.Pages, title)
		}
	}
	n.Keys.End, n.Keys.Generation = keys.Start, keys.Generation
	return part, nil
}

// A world is hosts whose directories are laid out as the daemon's. Their network
// is in memory, so the addresses that a fixture stores are always free.
type world struct {
	t       *testing.T
	ctx     context.Context
	root    string
	log     *slog.Logger
	network *memory.Network
	hosts   map[string]*member
	// storeOnly leaves out the notebooks, as the daemon does.
	storeOnly bool
}

type member struct {
	*kv.Store
	cluster *cluster.Cluster
	db      *kv.DB
}

func newWorld(t *testing.T) *world {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	w := &world{t, ctx, t.TempDir(), slog.New(slog.DiscardHandler), memory.NewNetwork(), map[string]*member{}, false}
	t.Cleanup(w.stopAll)
	return w
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) path(parts ...string) string { return filepath.Join(w.root, filepath.Join(parts...)) }

// open takes from entry only how a new host founds or joins its cluster.
func (w *world) open(name string, entry host.Config) error {
	stored, err := datadir.Check(w.path(name), name)
	if err != nil {
		return err
	}
	addr := name
	if stored != nil {
		addr = stored.Self.Addr
	}
	db, err := kv.OpenDB(w.path(name, datadir.Store), kv.Config{Logger: w.log})
	if err != nil {
		return err
	}
	space, err := db.Space(2)
	w.must(err)
	spaces := []cluster.Space{space}
	if !w.storeOnly {
		spaces = append(spaces, cluster.Space{Kind: notebooks.Name(), Machine: notebooks.Open})
	}
	peers, err := w.network.Listen(addr)
	w.must(err)
	c, err := cluster.Open(cluster.Config{
		Spaces: spaces,
		Host: host.Config{
			Name: name, Dir: w.path(name), Transport: peers, Founders: entry.Founders, Join: entry.Join,
			ElectionTimeout: 200 * time.Millisecond, Logger: w.log,
		},
	})
	if err != nil {
		return errors.Join(err, db.Close())
	}
	w.hosts[name] = &member{kv.NewStore(c, db), c, db}
	return nil
}

func (w *world) start(entry host.Config, names ...string) {
	w.t.Helper()
	for _, name := range names {
		w.must(w.open(name, entry))
	}
	for _, name := range names {
		w.must(w.hosts[name].cluster.Ready(w.ctx))
	}
}

func (w *world) stop(name string) {
	m := w.hosts[name]
	delete(w.hosts, name)
	w.must(errors.Join(m.Close(), m.cluster.Close(), m.db.Close()))
}

func (w *world) stopAll() {
	for name := range w.hosts {
		w.stop(name)
	}
}

// verify waits until every replica answers, and requires that they all agree.
func (w *world) verify(through string) {
	w.t.Helper()
	for settled := false; !settled; time.Sleep(10 * time.Millisecond) {
		verdicts, err := w.hosts[through].cluster.Verify(w.ctx)
		w.must(errors.Join(err, w.ctx.Err()))
		settled = true
		for _, v := range verdicts {
			if settled = settled && v.OK(); len(v.Differing) > 0 {
				w.t.Fatalf("the replicas of shard %d differ: %+v", v.Shard, v)
			}
		}
	}
}

// withNotebook runs a request on the shard that has a title.
func (w *world) withNotebook(title string, request func(host.Typed[note, int, string, string]) error) {
	w.t.Helper()
	w.must(w.hosts["b"].cluster.Keys(notebooks.Name()).Do(w.ctx, title, func(_ context.Context, s host.Shard, _ router.Target) error {
		return request(host.Bind(notebooks, s))
	}))
}
