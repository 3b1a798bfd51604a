package hashiraft_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/hashicorp/raft"

	"github.com/rafthost/raft-host/hashiraft"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// An oldServer is the real hashicorp/raft, as the leader of a cluster of one.
type oldServer struct {
	*raft.Raft
	t         *testing.T
	dir       string
	fsm       *Store
	snapshots *raft.FileSnapshotStore
	logs      *raft.InmemStore
}

func withBoth(t *testing.T, test func(*testing.T, *oldServer, *hosttest.Cluster)) {
	synctest.Test(t, func(t *testing.T) {
		old := &oldServer{t: t, dir: t.TempDir(), fsm: NewStore(), logs: raft.NewInmemStore()}
		var err error
		old.snapshots, err = raft.NewFileSnapshotStore(old.dir, 3, io.Discard)
		must(t, err)
		config := raft.DefaultConfig()
		config.LocalID, config.LogOutput = "old", io.Discard
		address, transport := raft.NewInmemTransport("")
		old.Raft, err = raft.NewRaft(config, old.fsm, old.logs, old.logs, old.snapshots, transport)
		must(t, err)
		defer func() { must(t, old.Shutdown().Error()) }()
		must(t, old.BootstrapCluster(raft.Configuration{Servers: []raft.Server{{ID: "old", Address: address}}}).Error())
		<-old.LeaderCh()
		test(t, old, hosttest.New(t, hosttest.Config{
			Machines:  map[string]shard.Factory{kind.Name(): kind.Open},
			Configure: func(c *host.Config) { c.LogBytes = 64 << 10 },
		}))
	})
}

func (o *oldServer) set(key, value string) {
	o.t.Helper()
	must(o.t, o.Apply(Set{Key: key, Value: value}.Encode(), 0).Error())
}

func (o *oldServer) snapshot() {
	o.t.Helper()
	must(o.t, o.Barrier(0).Error())
	must(o.t, o.Snapshot().Error())
}

func TestAShardGoesOnFromTheOldClustersSnapshot(t *testing.T) {
	withBoth(t, func(t *testing.T, old *oldServer, c *hosttest.Cluster) {
		const keys = 300
		ctx, padding := t.Context(), strings.Repeat("x", 4<<10)
		for i := range keys {
			if old.set(fmt.Sprint(i), padding); i == keys/2 {
				old.snapshot()
			}
		}
		old.snapshot()
		must(t, old.Barrier(0).Error()) // an entry that is no command
		must(t, migrate(ctx, c.Host("a"), old.snapshots, old.logs))

		// Two callers race for each key, with the index that the old cluster gave it.
		var writes []host.Future[uint64]
		for i := range 2 * keys {
			item, err := old.fsm.Get(fmt.Sprint(i / 2))
			must(t, err)
			set := Set{Key: fmt.Sprint(i / 2), Value: fmt.Sprint(i, padding), IfIndex: item.ModifyIndex}
			writes = append(writes, host.Bind(kind, c.Host("b").Shard(1)).Submit(ctx, set.Encode()))
		}
		indexes, entries := []uint64{old.LastIndex()}, map[uint64]bool{}
		for i, w := range writes {
			index, err := w.Wait()
			if i%2 == 1 {
				if !errors.Is(err, shard.Rejection(ErrConflict.Error())) {
					t.Fatalf("the second write to key %d gave %v", i/2, err)
				}
				continue
			}
			if must(t, err); index <= indexes[len(indexes)-1] {
				t.Fatalf("index %d came after %v", index, indexes)
			}
			indexes, entries[w.Index()] = append(indexes, index), true
		}
		if len(entries) == keys {
			t.Fatal("no two writes shared an entry")
		}

		for _, name := range c.Names() {
			c.Crash(name)
			c.Restart(name)
		}
		must(t, migrate(ctx, c.Host("c"), old.snapshots, old.logs)) // it changes nothing
		d := c.Add("d")
		must(t, d.Shard(1).Change(ctx, shard.Change{Voters: c.IDs("d")}))
		for i := range keys {
			item, err := host.Bind(kind, d.Shard(1)).Read(ctx, fmt.Sprint(i))
			if must(t, err); item != (Item{fmt.Sprint(2*i, padding), indexes[i+1]}) {
				t.Fatalf("key %d has %.9q from index %d, want index %d", i, item.Value, item.ModifyIndex, indexes[i+1])
			}
		}
		if _, err := host.Bind(kind, d.Shard(1)).Read(ctx, "none"); !errors.Is(err, shard.Rejection(ErrNoKey.Error())) {
			t.Errorf("a missing key gave %v", err)
		}
	})
}

// A shortStore loses the last byte of each snapshot.
type shortStore struct{ raft.SnapshotStore }

func (s shortStore) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	meta, r, err := s.SnapshotStore.Open(id)
	if err != nil {
		return nil, nil, err
	}
	return meta, struct {
		io.Reader
		io.Closer
	}{io.LimitReader(r, meta.Size-1), r}, nil
}

func TestImportRefusesToLoseData(t *testing.T) {
	withBoth(t, func(t *testing.T, old *oldServer, c *hosttest.Cluster) {
		ctx, h := t.Context(), c.Host("a")
		refused := func(snapshots raft.SnapshotStore, logs raft.LogStore, want string) {
			t.Helper()
			if err := migrate(ctx, h, snapshots, logs); err == nil || !strings.Contains(err.Error(), want) {
				t.Fatalf("got %v, want %q", err, want)
			}
		}
		old.set("first", "1")
		refused(nil, nil, hashiraft.ErrNoSnapshot.Error())
		refused(old.snapshots, old.logs, hashiraft.ErrNoSnapshot.Error())
		old.snapshot()
		old.set("second", "2")
		must(t, old.Barrier(0).Error())
		refused(old.snapshots, old.logs, hashiraft.ErrStaleSnapshot.Error())
		old.snapshot()
		refused(shortStore{old.snapshots}, old.logs, "should have")

		all, err := old.snapshots.List()
		must(t, err)
		latest := filepath.Join(old.dir, "snapshots", all[0].ID)
		must(t, os.WriteFile(filepath.Join(latest, "state.bin"), []byte("{}"), 0o600))
		refused(old.snapshots, nil, "CRC mismatch")

		// The refusals have left the ID free. Without the log, the older snapshot is taken.
		must(t, os.RemoveAll(latest))
		must(t, migrate(ctx, h, old.snapshots, nil))
		if item, err := host.Bind(kind, h.Shard(1)).Read(ctx, "first"); err != nil || item.Value != "1" {
			t.Errorf("got %v: %v", item, err)
		}
	})
}
