package compat

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/statedb"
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
	program program
	// appVersion is that of the hosts that start.
	appVersion uint32
	// unsettled keeps the hosts that start from settling the transactions that are in doubt.
	unsettled bool
}

// A program says what the hosts run beside the store.
type program int

const (
	withNotebooks program = iota
	storeOnly
	withAccounts
)

type member struct {
	*kv.Store
	cluster *cluster.Cluster
	db      *kv.DB
	// state is nil unless the program has accounts.
	state *statedb.DB
}

func newWorld(t *testing.T) *world {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	w := &world{
		t: t, ctx: ctx, root: t.TempDir(), log: slog.New(slog.DiscardHandler),
		network: memory.NewNetwork(), hosts: map[string]*member{},
	}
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

// open takes from entry only how a new host founds or joins its cluster, and the size of its log.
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
	m := &member{db: db}
	config := cluster.Config{
		Spaces: []cluster.Space{space},
		Host: host.Config{
			Name: name, Dir: w.path(name), Founders: entry.Founders, Join: entry.Join, LogBytes: entry.LogBytes,
			ElectionTimeout: 200 * time.Millisecond, Logger: w.log, AppVersion: w.appVersion,
		},
	}
	switch w.program {
	case storeOnly:
	case withNotebooks:
		config.Spaces = append(config.Spaces, cluster.Space{Kind: notebooks.Name(), Machine: notebooks.Open})
	case withAccounts:
		if m.state, err = statedb.Open(w.path(name, stateDir), statedb.Config{Logger: w.log}); err != nil {
			return errors.Join(err, db.Close())
		}
		addAccounts(&config, m.state)
	}
	for i, s := range config.Spaces {
		if w.unsettled && s.Transactions != nil {
			config.Spaces[i].Transactions = new(multishard.Tracker) // no replica reports to this one
		}
	}
	config.Host.Transport, err = w.network.Listen(addr)
	w.must(err)
	if m.cluster, err = cluster.Open(config); err != nil {
		return errors.Join(err, m.closeDatabases())
	}
	m.Store, w.hosts[name] = kv.NewStore(m.cluster, db), m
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
	w.must(errors.Join(m.Close(), m.cluster.Close(), m.closeDatabases()))
}

func (m *member) closeDatabases() error {
	if m.state == nil {
		return m.db.Close()
	}
	return errors.Join(m.db.Close(), m.state.Close())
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

func (w *world) await(what string, done func() bool) {
	w.t.Helper()
	for ; !done(); time.Sleep(10 * time.Millisecond) {
		if w.ctx.Err() != nil {
			w.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// take returns the first n events of a watch.
func take[E any](w *world, events iter.Seq2[E, error], n int) (taken []E) {
	w.t.Helper()
	if n == 0 {
		return nil
	}
	for e, err := range events {
		w.must(err)
		if taken = append(taken, e); len(taken) == n {
			break
		}
	}
	return taken
}

func wantEqual[T any](w *world, what string, got, want T) {
	w.t.Helper()
	if !reflect.DeepEqual(got, want) {
		w.t.Errorf("%s: got\n%.2000s, want\n%.2000s", what, fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", want))
	}
}
