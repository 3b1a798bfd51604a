package mesh

import (
	"testing"
	"time"
)

func (w *world) wantAllReach(nodes ...*node) {
	w.Helper()
	pass(5 * time.Second)
	for _, from := range nodes {
		for _, to := range nodes {
			if got := from.member(to.ID()).Addr; got != to.addr || !from.Reachable(to.ID()) {
				w.Fatalf("%s has %s at %q, reachable: %v\n%s", from.cfg.Name, to.cfg.Name, got, from.Reachable(to.ID()), from.logs)
			}
			if from != to {
				from.wantReach(to)
			}
		}
	}
}

func (n *node) restartAt(addr string, entry Config) *node {
	n.cfg.Founders, n.cfg.Join = entry.Founders, entry.Join
	return n.at(addr).start()
}

func TestHostsThatAllMoveFindEachOther(t *testing.T) {
	moved := Config{Founders: map[string]string{"a": "x", "b": "y", "c": "z"}}
	for name, c := range map[string]struct {
		addrs   [3]string
		entries [3]Config
	}{
		"by the founder list":         {[3]string{"x", "y", "z"}, [3]Config{moved, moved, moved}},
		"by one host's founder list":  {[3]string{"x", "y", "z"}, [3]Config{moved}},
		"by a list with wrong names":  {[3]string{"z", "x", "y"}, [3]Config{moved, moved, moved}},
		"by one address to join":      {[3]string{"x", "y", "z"}, [3]Config{through("x"), through("x"), through("x")}},
		"by a chain of addresses":     {[3]string{"x", "y", "z"}, [3]Config{through("gone", "y"), through("z")}},
		"in each other's places":      {addrs: [3]string{"b", "c", "a"}},
		"two swapped":                 {addrs: [3]string{"b", "a", "c"}},
		"one in the place of another": {addrs: [3]string{"b", "y", "z"}},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				var nodes [3]*node
				nodes[0], nodes[1], nodes[2] = w.trio()
				for _, n := range nodes {
					n.stop()
				}
				for i, n := range nodes {
					n.restartAt(c.addrs[i], c.entries[i])
					pass(3 * time.Second) // each starts after the others' first search
				}
				w.wantAllReach(nodes[:]...)
			})
		})
	}
}

func TestTwoHostsSwapAddressesWithNoThird(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		a.stop()
		b.stop()
		c.stop()
		w.wantAllReach(a.restartAt("b", Config{}), b.restartAt("a", Config{}))
	})
}

func TestSearchLeavesAnotherClusterAlone(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		stranger := w.node("b", Config{}).at("x").joined()
		a.stop()
		b.stop()
		c.stop()
		a.restartAt("y", through("x"))
		pass(3 * time.Second)
		if err := a.outcome(); err != nil || len(a.Members()) != 3 || len(stranger.Members()) != 1 || a.Reachable(b.ID()) {
			t.Fatalf("%v; a has %v, and the stranger %v", err, a.Members(), stranger.Members())
		}
		a.wantLog("refused by a peer", "belongs to cluster")
	})
}

func TestExpelledHostHearsOfItFromAHostThatMoved(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		b.stop()
		c.stop()
		w.must(a.Expel(c.ID()))
		a.stop()
		a.restartAt("x", Config{})
		wantError(t, c.restartAt("c", through("x")).failure(), ErrRefused, "expelled")
	})
}

func TestHostWithAWrongAddressIsNotReachable(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		c.stop()
		c.cfg.Advertise = "nowhere"
		c.at("x").start()
		pass(5 * time.Second)
		c.wantReach(a)
		if a.Reachable(c.ID()) || c.Reachable(c.ID()) || !c.Reachable(a.ID()) || !a.Reachable(a.ID()) {
			t.Fatal("c is said to be reachable, or a is not")
		}
		c.Redial(a.ID()) // as an engine does that hears nothing
		pass(time.Second)
		c.wantLog("does not reach this host", "advertised=nowhere")

		c.stop()
		c.cfg.Advertise = ""
		w.wantAllReach(a, b, c.start())
		a.stop()
		b.stop()
		if pass(10 * time.Second); !c.Reachable(c.ID()) {
			t.Fatal("a host whose peers are down takes itself for unreachable")
		}
	})
}
