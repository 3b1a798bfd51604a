package mesh

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
)

func wantOneCluster(w *world, nodes ...*node) {
	w.Helper()
	var ids []shard.HostID
	for _, n := range nodes {
		w.must(n.outcome())
		ids = append(ids, n.ID())
	}
	pass(time.Second)
	for _, n := range nodes {
		if n.ClusterID() == 0 || n.ClusterID() != nodes[0].ClusterID() || !slices.Equal(n.Founders(), ids) {
			w.Fatalf("%s has cluster %x and founders %v, want %x and %v", n.cfg.Name, n.ClusterID(), n.Founders(), nodes[0].ClusterID(), ids)
		}
		for _, to := range nodes {
			if to != n {
				n.wantReach(to)
			}
		}
	}
}

func TestFoundAlone(t *testing.T) {
	inWorld(t, func(w *world) { wantOneCluster(w, w.node("<b>é & co", Config{}).start()) })
}

func TestFoundingWaitsForEveryFounder(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := founders("a", "b", "c")
		a, b := w.node("a", cfg).start(), w.node("b", cfg).start()
		wantError(t, a.outcome(), context.DeadlineExceeded, `waiting for founder "c"`)
		if a.ClusterID() != 0 || a.Founders() != nil {
			t.Fatal("a has a cluster too early")
		}
		wantOneCluster(w, a, b, w.node("c", cfg).start())
	})
}

func TestFoundingWaitsForEveryFoundersDisk(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := founders("a", "b")
		b, resume := w.node("b", cfg).start(), make(chan struct{})
		b.disk.SetHook(func(memfs.Op) error { <-resume; return nil })
		a := w.node("a", cfg).start()
		err := a.outcome()
		close(resume)
		wantError(t, err, context.DeadlineExceeded, "")
		wantOneCluster(w, a, b)
	})
}

// crashAt starts a host whose power fails at a file operation, and then starts
// it again. It reports whether the host got as far as that operation.
func crashAt(n *node, op int, seed uint64) bool {
	n.disk.FailAt(op, memfs.ErrPowerCut)
	if n.open() == nil {
		n.Start(n.recorder)
		if n.failure() == nil {
			n.disk.SetHook(nil)
			return false
		}
		n.stop()
	}
	n.disk.SetHook(nil)
	n.disk.Crash(rand.New(rand.NewPCG(seed, uint64(op))))
	n.start()
	return true
}

func everyCrash(t *testing.T, scenario func(w *world, op int, seed uint64) bool) {
	t.Helper()
	op := 0
	for crashed := true; crashed; {
		op++
		for seed := range uint64(4) {
			inWorld(t, func(w *world) { crashed = scenario(w, op, seed) })
		}
	}
	if op < 10 {
		t.Fatalf("only %d crash points were tried", op)
	}
}

func TestFoundingSurvivesACrashAtEveryStep(t *testing.T) {
	everyCrash(t, func(w *world, op int, seed uint64) bool {
		cfg := founders("a", "b", "c")
		a, b, c := w.node("a", cfg).start(), w.node("b", cfg).start(), w.node("c", cfg)
		crashed := crashAt(c, op, seed)
		wantOneCluster(w, a, b, c)
		return crashed
	})
}

func TestDifferingFounderListsAreRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.node("a", founders("a", "b")).start(), w.node("b", founders("a", "b", "c")).start()
		for _, n := range []*node{a, b} {
			wantError(t, n.outcome(), ErrRefused, `["a" "b" "c"]`)
			n.wantLog("founder lists differ")
		}
	})
}

func TestEmptiedFoundersMustJoin(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		a.stop()
		b.stop()
		c.stop()
		// Even a majority of emptied founders waits for the last.
		b2, c2 := w.node("b", b.cfg).start(), w.node("c", c.cfg).start()
		wantError(t, c2.outcome(), context.DeadlineExceeded, `founder "a"`)
		a.start()
		pass(time.Second)
		for _, n := range []*node{b2, c2} {
			wantError(t, n.outcome(), ErrRefused, "join instead")
			wantError(t, n.failure(), ErrRefused, "join instead")
			if n.ClusterID() != 0 || a.member(n.ID()).ID != 0 {
				t.Fatal("an emptied founder got in")
			}
		}
		a.wantLog("refused a peer", "join instead")

		c2.stop()
		c2.cfg.Founders, c2.cfg.Join = nil, []string{"a"}
		c2.joined()
		if !slices.Equal(c2.Founders(), []shard.HostID{a.ID(), b.ID(), c.ID()}) || !a.member(c.ID()).Removed {
			t.Fatalf("founders %v, members %v", c2.Founders(), a.Members())
		}
	})
}

func TestHostsWithTheSameSettingsFoundOrJoin(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := founders("a", "b", "c")
		cfg.Join = []string{"a", "b", "c"}
		d := w.node("d", cfg).start()
		pass(time.Second)
		a, b, c := w.node("a", cfg).start(), w.node("b", cfg).start(), w.node("c", cfg).start()
		pass(10 * time.Second)
		if wantOneCluster(w, a, b, c); !d.isReady() || d.ClusterID() != a.ClusterID() {
			t.Fatalf("host d is in cluster %x", d.ClusterID())
		}
		a.stop()
		emptied := w.node("a", cfg).start()
		pass(20 * time.Second)
		if !emptied.isReady() || emptied.ClusterID() != b.ClusterID() || !b.member(a.ID()).Removed || !b.has(emptied.ID()) {
			t.Fatalf("the emptied founder is in cluster %x, and host b knows %v", emptied.ClusterID(), b.Members())
		}
	})
}

func TestFounderEmptiedBeforeAnythingIsStored(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := founders("a", "b", "c")
		a, c := w.node("a", cfg).start(), w.node("c", cfg).start()
		pass(time.Second)
		c.stop()
		pass(time.Second)
		b := w.node("b", cfg).start()
		pass(time.Second)
		wantOneCluster(w, a, b, w.node("c", cfg).start())
	})
}

func TestFounderEmptiedAfterOthersStoredIt(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := founders("a", "b")
		b := w.node("b", cfg).start()
		b.disk.FailAt(1, memfs.ErrPowerCut)
		a := w.node("a", cfg).start()
		pass(time.Second)
		b.stop()
		b2 := w.node("b", cfg).start()
		wantError(t, b2.outcome(), ErrRefused, "empty every founder's directory")
		wantError(t, a.outcome(), context.DeadlineExceeded, "")
	})
}

func TestEntryIsIgnoredOnceInACluster(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		a.stop()
		a.cfg.Founders, a.cfg.Join = map[string]string{"x": "x"}, []string{"y"}
		a.start()
		if !a.isReady() || !a.has(b.ID()) || !a.has(c.ID()) {
			t.Fatal("Start returned before the stored members were added")
		}
		wantOneCluster(w, a, b, c)
	})
}

func TestJoinSurvivesACrashAtEveryStep(t *testing.T) {
	everyCrash(t, func(w *world, op int, seed uint64) bool {
		a, d := w.node("a", Config{}).joined(), w.node("d", through("a"))
		crashed := crashAt(d, op, seed)
		w.must(d.outcome())
		pass(time.Second)
		d.wantReach(a)
		if len(a.Members()) != 2 {
			w.Fatalf("members: %v", a.Members())
		}
		return crashed
	})
}

func TestJoinThroughAnyHost(t *testing.T) {
	inWorld(t, func(w *world) {
		d := w.node("d", Config{Join: []string{"d", "nowhere", "b"}, Labels: map[string]string{"zone": "z1"}}).start()
		wantError(t, d.outcome(), context.DeadlineExceeded, "joining through")
		a, _, c := w.trio()
		w.must(d.outcome())
		e := w.node("e", through("d")).joined()
		pass(time.Second)
		if e.ClusterID() != a.ClusterID() || !slices.Equal(e.Founders(), a.Founders()) || c.member(d.ID()).Labels["zone"] != "z1" {
			t.Fatalf("cluster %x, founders %v, members %v", e.ClusterID(), e.Founders(), c.Members())
		}
		a.wantReach(e)
		e.wantReach(c)
	})
}

func TestLiveHostKeepsItsName(t *testing.T) {
	for _, name := range []string{"a", "c"} {
		inWorld(t, func(w *world) {
			a, _, c := w.trio()
			// The contact has only just started, and Live is false for everyone.
			a.stop()
			a.start()
			wantError(t, w.node(name, through("a")).at("new").start().outcome(), ErrRefused, "held by a live host")
			a.wantLog("held by a live host")
			a.wantReach(c)
		})
	}
}

func TestRestartedContactWaitsBeforeATakeover(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _, c := w.trio()
		a.stop()
		w.part(a, c)
		a.start()
		rival := w.node("c", through("a")).at("new").start()
		pass(time.Second)
		w.net.HealAll()
		wantError(t, rival.outcome(), ErrRefused, "held by a live host")
	})
}

func TestTakeoverWaitsWhileAnyHostHearsTheHolder(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		w.part(a, c)
		a.hear(b.ID(), true)
		b.hear(c.ID(), true)
		c2 := w.node("c", through("a")).at("new").start()
		wantError(t, c2.outcome(), context.DeadlineExceeded, "may still be live")
		a.hear(c.ID(), true)
		b.hear(c.ID(), false)
		wantError(t, c2.outcome(), context.DeadlineExceeded, "may still be live")
		a.hear(c.ID(), false)
		w.must(c2.outcome())
		wantError(t, c.failure(), ErrRefused, "taken over")
		pass(time.Second)
		if b.has(c.ID()) || !b.member(c.ID()).Removed {
			t.Fatalf("members: %v", b.Members())
		}
		b.wantReach(c2)
	})
}

func TestJoinersOfOneNameThroughPartedContacts(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.node("a", Config{}).joined(), w.node("b", through("a")).joined()
		first, second := w.node("x", through("a")).at("x1"), w.node("x", through("b")).at("x2")
		pass(time.Second)
		w.part(a, b)
		w.part(first, b)
		w.part(second, a)
		first.joined()
		pass(time.Second)
		second.joined()
		w.net.HealAll()
		wantError(t, second.failure(), ErrRefused, "taken over")
		pass(time.Second)
		b.wantReach(first)
		if !a.member(second.ID()).Removed {
			t.Fatalf("members: %v", a.Members())
		}
	})
}

func TestFullClusterRefusesAJoiner(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.node("a", Config{}).joined()
		var past []record
		for i := range maxMembers - 2 {
			past = append(past, record{id: shard.HostID(i + 1), name: fmt.Sprint(i), epoch: 1, addr: "x", removed: true})
		}
		w.must(a.learn(past...))
		if got := len(w.node("b", through("a")).joined().Members()); got != maxMembers {
			t.Fatalf("%d members", got)
		}
		wantError(t, w.node("c", through("a")).start().outcome(), ErrRefused, "limit")
	})
}

func TestCloseEndsTheWaitForReady(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.node("a", founders("a", "b")).start()
		time.AfterFunc(time.Second, a.stop)
		if err := a.outcome(); !errors.Is(err, shard.ErrClosed) {
			t.Fatal(err)
		}
	})
}
