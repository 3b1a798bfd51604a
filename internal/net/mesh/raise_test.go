package mesh

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// A host that supports only level 1 stands for the first release in these tests.
// The release itself runs in integration/upgrade.
var second = level.Versions{Level: 2}

func supporting(v level.Versions, cfg Config) Config {
	cfg.Supports = v
	return cfg
}

func (n *node) restartWith(v level.Versions) error {
	n.stop()
	n.cfg.Supports = v
	err := n.open()
	if err == nil {
		n.Start(n.recorder)
	}
	return err
}

// upgradedTrio is a cluster at level 1 whose hosts all support level 2.
func (w *world) upgradedTrio() (a, b, c *node) {
	cfg := supporting(level.Oldest, founders("a", "b", "c"))
	a, b, c = w.node("a", cfg).start(), w.node("b", cfg).start(), w.node("c", cfg).start()
	w.must(errors.Join(a.outcome(), b.outcome(), c.outcome()))
	w.must(errors.Join(a.restartWith(second), b.restartWith(second), c.restartWith(second)))
	pass(time.Second)
	return a, b, c
}

// storedFormat is what the first release looks at to refuse a directory.
func (n *node) storedFormat() byte {
	data, err := vfs.ReadFile(n.disk, n.cfg.identityPath())
	n.w.must(err)
	return data[len(identityMagic)+3]
}

func (w *world) wantLevel(agreed level.Versions, format byte, nodes ...*node) {
	w.Helper()
	for _, n := range nodes {
		if n.Agreed() != agreed || n.storedFormat() != format {
			w.Fatalf("%s has %v in format %d, want %v in format %d", n.cfg.Name, n.Agreed(), n.storedFormat(), agreed, format)
		}
	}
}

// beforePromise runs f once, when the host is first asked to bind itself.
func (n *node) beforePromise(f func()) {
	m, once := n.Mesh, sync.OnceFunc(f)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.handlers[routePromise] = func(ctx context.Context, from shard.HostID, request []byte) ([]byte, error) {
		if len(request) > 0 {
			once()
		}
		return m.servePromise(ctx, from, request)
	}
}

func TestAClusterStartsWithWhatAllItsFoundersSupport(t *testing.T) {
	app := func(v uint32) level.Versions { return level.Versions{Level: 2, App: v} }
	for _, test := range []struct{ b, want level.Versions }{{app(7), app(5)}, {app(3), app(3)}, {level.Versions{Level: 1, App: 5}, level.Oldest}} {
		inWorld(t, func(w *world) {
			cfg := founders("a", "b")
			a, b := w.node("a", supporting(app(5), cfg)).start(), w.node("b", supporting(test.b, cfg)).start()
			w.must(errors.Join(a.outcome(), b.outcome()))
			c := w.node("c", supporting(app(9), through("a"))).joined()
			w.wantLevel(test.want, byte(test.want.Level), a, b, c)
		})
	}
}

func TestRaiseIsForGood(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.upgradedTrio()
		w.wantLevel(level.Oldest, 1, a, b, c)
		w.must(b.Raise(w.Context()))
		w.wantLevel(second, 2, a, b, c)
		a.wantReach(c)
		wantError(w, w.node("old", supporting(level.Oldest, through("c"))).start().outcome(), ErrRefused, "upgrade finish")
		wantError(w, c.restartWith(level.Oldest), nil, "needs level 2")
		w.must(a.Raise(w.Context())) // there is nothing to do, so c may be down
		w.must(c.restartWith(second))
		w.wantLevel(second, 2, c)
	})
}

func TestARefusedRaiseBindsNobody(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.upgradedTrio()
		w.must(b.restartWith(level.Oldest))
		c.stop()
		err := a.Raise(w.Context())
		wantError(w, err, shard.ErrNeedsUpgrade, `host "b" supports only level 1; host "c" did not answer`)
		w.wantLevel(level.Oldest, 1, a, b, c)
		if got := a.member(b.ID()).Supports; got != level.Oldest {
			w.Fatalf("after going back, b still supports %v", got)
		}
		w.must(errors.Join(b.restartWith(second), a.Expel(c.ID()), a.Raise(w.Context())))
		w.wantLevel(second, 2, a, b)
	})
}

func TestAHostGoesBackBetweenTheRounds(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.upgradedTrio()
		asked, raised := make(chan struct{}), make(chan error)
		c.beforePromise(func() {
			close(asked)
			<-c.Mesh.open.Done()
		})
		go func() { raised <- a.Raise(w.Context()) }()
		<-asked
		w.must(c.restartWith(level.Oldest))
		wantError(w, <-raised, shard.ErrNeedsUpgrade, `host "c" supports only level 1`)
		pass(time.Second)
		w.wantLevel(level.Oldest, 2, a, b)
		w.wantLevel(level.Oldest, 1, c)
		a.wantReach(c)
		c.wantReach(b)
		wantError(w, w.node("old", supporting(level.Oldest, through("b"))).start().outcome(), ErrRefused, "upgrade finish")
		w.wantLevel(level.Oldest, 2, w.node("new", through("b")).joined())
		w.must(errors.Join(c.restartWith(second), c.Raise(w.Context())))
		w.wantLevel(second, 2, a, b, c)
	})
}

// Even a newcomer that supports the level could go back, until it too has promised.
func TestAHostThatJoinsBetweenTheRoundsIsAskedToo(t *testing.T) {
	for _, supports := range []level.Versions{level.Oldest, second} {
		inWorld(t, func(w *world) {
			a, b, c := w.upgradedTrio()
			late := w.node("late", supporting(supports, through("c")))
			w.part(late, a)
			w.part(late, b)
			// With no gossip, a can learn of the newcomer only from the promise of c.
			for _, n := range []*node{a, b} {
				n.mu.Lock()
				n.handlers[routeGossip] = func(context.Context, shard.HostID, []byte) ([]byte, error) { return nil, nil }
				n.mu.Unlock()
			}
			c.beforePromise(func() { late.joined() })
			wantError(w, a.Raise(w.Context()), shard.ErrNeedsUpgrade, `host "late"`)
			w.wantLevel(level.Oldest, 2, a, b, c)
		})
	}
}

func TestHostsThatAnExpelledOneAdmittedAreCaught(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.upgradedTrio()
		old, young := w.node("old", supporting(level.Oldest, through("c"))), w.node("young", through("c"))
		for _, n := range []*node{c, old, young} {
			w.part(n, a)
			w.part(n, b)
		}
		old.joined()
		young.joined()
		w.must(errors.Join(a.Expel(c.ID()), a.Raise(w.Context())))
		w.net.HealAll()
		pass(10 * time.Second)
		w.wantLevel(second, 2, a, b, young)
		old.wantLog("refused by a peer", "run a newer release")
		for _, n := range []*node{a, young} {
			if n.has(old.ID()) {
				n.push(old.ID(), transport.Log, []byte("level 2"))
			}
		}
		pass(10 * time.Second)
		if got := old.taken(); len(got) > 0 {
			w.Fatalf("the old host was sent %v", got)
		}
	})
}

func TestAnAgreementCutsOffAnOldHostThatCameInAfterThePromise(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _, _ := w.upgradedTrio()
		old := w.node("old", supporting(level.Oldest, through("c"))).joined()
		pass(time.Second)
		a.wantReach(old)
		// This is how a hears of an upgrade that did not know of the old host.
		w.must(a.update(func(st *state) error { return st.agree(second) }))
		pass(time.Second)
		a.push(old.ID(), transport.Log, []byte("level 2"))
		pass(10 * time.Second)
		if got := old.taken(); len(got) > 0 {
			w.Fatalf("the old host was sent %v", got)
		}
	})
}

// Hosts lose power at a seeded write while two of them raise the level, and come
// back with the old binary if their directories allow it.
func TestNoHostUsesALevelThatAnotherCanGoBackFrom(t *testing.T) {
	for seed := range uint64(40) {
		inWorld(t, func(w *world) {
			rng := rand.New(rand.NewPCG(seed, 0))
			a, b, c := w.upgradedTrio()
			nodes := []*node{a, b, c}
			victim, writes := nodes[rng.IntN(3)], rng.IntN(16)
			victim.disk.SetHook(func(memfs.Op) error {
				if writes--; writes < 0 {
					return memfs.ErrPowerCut
				}
				return nil
			})
			var raising sync.WaitGroup
			for _, n := range nodes[:1+rng.IntN(2)] {
				raising.Go(func() { _ = n.Raise(w.Context()) }) // what is stored is checked, whatever it returns
			}
			raising.Wait()
			victim.stop()
			victim.disk.SetHook(nil)
			victim.disk.Crash(rng)
			wentBack := victim.restartWith(level.Oldest) == nil
			pass(5 * time.Second)
			for _, n := range nodes {
				if wentBack && n.Agreed() != level.Oldest {
					w.Fatalf("seed %d: %s went back, and %s has %v", seed, victim.cfg.Name, n.cfg.Name, n.Agreed())
				}
			}
			w.must(errors.Join(victim.restartWith(second), c.Raise(w.Context())))
			w.wantLevel(second, 2, nodes...)
		})
	}
}

func TestLabelsAtTheLimitLeaveRoomForVersions(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := through("a")
		cfg.Labels = map[string]string{}
		for i := range maxLabels {
			cfg.Labels[fmt.Sprintf("level%03d", i)] = strings.Repeat("1", maxLabelBytes/maxLabels-8)
		}
		a, b := w.node("a", Config{}).joined(), w.node("b", cfg).joined()
		if got := a.member(b.ID()); got.Supports != second || !maps.Equal(got.Labels, cfg.Labels) {
			w.Fatalf("a knows b as %+v", got)
		}
	})
}

func TestVersionsSurviveAnOldHostsGossipInEitherOrder(t *testing.T) {
	whole := record{id: 2, name: "b", epoch: 3, boot: 9, addr: "b", release: "v2", supports: second, promised: second}
	stripped := recordOf(&meshpb.Member{Id: 2, Name: "b", Epoch: 3, Boot: 9, Addr: "b"})
	for _, order := range [][]record{{whole, stripped}, {stripped, whole}} {
		st := &state{id: 1, members: map[shard.HostID]record{}}
		err := st.merge(order...)
		if got := st.members[2]; err != nil || got.supports != second || got.promised != second || got.release != "v2" {
			t.Errorf("got %+v, %v", got, err)
		}
	}
}

func TestARecoveredHostKeepsWhatItPromised(t *testing.T) {
	for _, promised := range []level.Versions{level.Oldest, second} {
		inWorld(t, func(w *world) {
			a, _, _ := w.upgradedTrio()
			w.must(a.update(func(st *state) error { return st.promise(promised) }))
			a.stop()
			stored, err := ReadStored(a.disk, a.cfg.Dir, "a")
			w.must(err)
			w.must(errors.Join(stored.ForceNewCluster(a.disk, a.cfg.Dir), a.restartWith(second)))
			w.wantLevel(promised, byte(promised.Level), a)
		})
	}
}
