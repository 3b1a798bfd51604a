package mesh

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"syscall"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/shard"
)

func TestMemberListSpreadsWithoutAQuorumAndIsStored(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		b.stop()
		c.stop()
		d := w.node("d", through("a")).joined()
		w.must(a.Expel(c.ID()))
		pass(time.Second)
		a.stop()
		// b has never heard of d, which dials in and brings the news.
		b.start()
		pass(time.Second)
		b.wantReach(d)
		want := d.Members()
		d.stop()
		b.stop()
		if got := b.start().Members(); !reflect.DeepEqual(got, want) || !b.member(c.ID()).Removed {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestNewAddressAndLabelsSpreadThroughAThirdHost(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _, c := w.trio()
		c.stop()
		c.at("elsewhere").cfg.Labels = map[string]string{"zone": "z2"}
		w.part(a, c)
		c.start()
		pass(time.Second)
		if got := a.member(c.ID()); got.Addr != "elsewhere" || got.Labels["zone"] != "z2" {
			t.Fatalf("a has %v", got)
		}
		w.net.HealAll()
		pass(time.Second)
		a.wantReach(c)
	})
}

func TestExpelledHostIsRefusedForGood(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		c.stop()
		w.must(a.Expel(c.ID()))
		w.must(a.Expel(c.ID()))
		wantError(t, a.Expel(7), shard.ErrUnknownHost, "")
		pass(time.Second)
		a.stop()
		wantError(t, c.start().failure(), ErrRefused, "expelled")
		b.wantLog("refused a peer", "expelled")
		c.wantLog("refused by a peer", "expelled")
		if a.has(c.ID()) || b.has(c.ID()) {
			t.Fatal("c is still a peer")
		}
		b.stop()
		c.stop()
		wantError(t, c.start().outcome(), ErrRefused, "expelled")
	})
}

func TestHostExpelsItself(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		w.must(c.Expel(c.ID()))
		wantError(t, c.failure(), ErrRefused, "expelled")
		pass(time.Second)
		if !a.member(c.ID()).Removed || !b.member(c.ID()).Removed {
			t.Fatal("the news did not spread")
		}
		b.stop()
		wantError(t, a.Expel(a.ID()), ErrUnreachable, "no peer")
	})
}

func TestOldCopyOfADirectoryIsRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		b.stop()
		path := c.cfg.identityPath()
		backup, err := vfs.ReadFile(c.disk, path)
		w.must(err)
		for range 2 {
			c.stop()
			c.start()
			pass(time.Second)
		}
		c.stop()
		w.must(vfs.WriteAtomic(c.disk, path, backup))
		wantError(t, c.start().failure(), ErrRefused, "old copy")
		a.wantLog("old copy")
		for range 3 {
			c.stop()
			wantError(t, c.start().failure(), ErrRefused, "old copy")
		}
	})
}

func TestACopyFromOneRunAgoIsRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		_, _, c := w.trio()
		c.stop()
		backup, err := vfs.ReadFile(c.disk, c.cfg.identityPath())
		w.must(err)
		c.start()
		pass(time.Second)
		c.stop()
		w.must(vfs.WriteAtomic(c.disk, c.cfg.identityPath(), backup))
		wantError(t, c.start().failure(), ErrRefused, "old copy")
	})
}

func TestFailureToStoreStopsTheHost(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _, c := w.trio()
		a.disk.FailAt(1, syscall.EIO)
		wantError(t, a.Expel(c.ID()), syscall.EIO, "identity")
		if !errors.Is(a.failure(), syscall.EIO) || a.member(c.ID()).Removed {
			t.Fatal("the host acted on what it did not store")
		}
	})
}

func TestListsConvergeInAnyOrder(t *testing.T) {
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 0))
		states := make([]*state, 4)
		for i := range states {
			states[i] = &state{members: map[shard.HostID]record{}}
		}
		exchange := func(from, to *state) {
			records, err := decodeRecords(from.since(0))
			if err = errors.Join(err, to.merge(records...)); err != nil {
				t.Fatal(err)
			}
		}
		newest, expelled := map[shard.HostID]uint64{}, map[shard.HostID]bool{}
		for range 30 {
			id, epoch := shard.HostID(1+rng.IntN(8)), 1+rng.Uint64N(5)
			r := record{
				id: id, name: fmt.Sprint(uint64(id) % 3), epoch: epoch, addr: fmt.Sprint(epoch),
				removed: rng.IntN(15) == 0, generation: rng.Uint64N(2), joined: rng.Int64N(3),
			}
			newest[id], expelled[id] = max(newest[id], epoch), expelled[id] || r.removed
			if err := states[rng.IntN(4)].merge(r); err != nil {
				t.Fatal(err)
			}
			exchange(states[rng.IntN(4)], states[rng.IntN(4)])
		}
		for i := range 3 * 4 * 4 {
			exchange(states[i%4], states[i/4%4])
		}
		held := map[string]bool{}
		for id, r := range states[0].members {
			if r.addr != fmt.Sprint(newest[id]) || !r.removed && (expelled[id] || held[r.name]) {
				t.Fatalf("seed %d: %+v", seed, r)
			}
			held[r.name] = held[r.name] || !r.removed
		}
		for _, st := range states {
			if !reflect.DeepEqual(st.since(0), states[0].since(0)) {
				t.Fatalf("seed %d: the lists differ", seed)
			}
		}
	}
}
