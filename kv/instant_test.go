package kv

import (
	"bytes"
	"context"
	"maps"
	"testing"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

func TestACaptureHasEachTransactionWhollyOrNotAtAll(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		begin := func(nth int) deadCaller {
			return newDeadCaller(ctx, t, nodes[0], put(keyOn(0, nth), "new"), put(keyOn(2, nth), "new"))
		}
		_, err := nodes[0].Put(ctx, []byte(keyOn(0, 3)), []byte("old"))
		must(t, err)
		begin(0).prepare(0)
		begin(1).prepare(0, 1)
		begin(2).prepare(0, 1).send(txnfmt.Commit, 1)
		newDeadCaller(ctx, t, nodes[0], on(ops.Delete, keyOn(0, 3)), put(keyOn(2, 3), "new")).prepare(0, 1)

		taken, err := nodes[1].Capture(ctx)
		must(t, err)
		defer taken.Close()
		got := map[string]string{}
		for _, id := range taken.Shards() {
			var dump bytes.Buffer
			_, err := taken.Dump(ctx, id, &dump)
			must(t, err)
			must(t, ReadDumpEntries(&dump, func(e ops.Entry) error { got[string(e.Key)] = string(e.Value); return nil }))
		}
		want := map[string]string{keyOn(0, 1): "new", keyOn(2, 1): "new", keyOn(0, 2): "new", keyOn(2, 2): "new", keyOn(2, 3): "new"}
		if !maps.Equal(got, want) {
			t.Fatalf("the capture has %v, want %v", got, want)
		}
	})
}

func TestASnapshotHasTheVotes(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		a := keyOn(0, 0)
		newDeadCaller(ctx, t, nodes[0], put(a, "1"), put(keyOn(2, 0), "1")).prepare(0, 1)
		taken, err := nodes[0].keys.Capture(ctx)
		must(t, err)
		defer taken.Close()

		db, err := OpenDB(t.TempDir(), Config{Logger: quiet})
		must(t, err)
		defer db.Close()
		m, err := db.open(1, span{})
		must(t, err)
		must(t, taken.Read(ctx, 1, m.Restore))
		must(t, m.Commit(shard.Mark{Index: 1}))
		reopened, err := db.open(1, span{})
		must(t, err)
		for _, m := range []*machine{m, reopened} {
			if !m.participant.Blocks(multishard.Lock{Key: a}) || len(db.transactions.Busy()) != 1 {
				t.Fatal("a replica that was built from a snapshot lacks the vote")
			}
		}
	})
}
