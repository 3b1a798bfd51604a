package kv

import (
	"bytes"
	"testing"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

func TestAJournalIsInNoSnapshotAndOutlastsNoReplica(t *testing.T) {
	open := func(db *DB) *machine {
		m, err := db.open(1, span{last: ops.Slots - 1})
		must(t, err)
		return m
	}
	// vote has a transaction vote for each letter. A commit of four begins a journal, and one of fewer does not.
	vote := func(m *machine, index uint64, letters string) {
		for _, letter := range letters {
			key := ops.SlotKey(ops.Slot([]byte{byte(letter)}))
			q := txnfmt.Request{
				Op: txnfmt.Prepare, Attempt: txnfmt.Attempt{ID: txnfmt.ID{Born: uint64(letter), Nonce: 1}, Time: 1}, First: key, Last: key,
				Proposal: &txnfmt.Proposal{Parts: []txnfmt.Part{{Key: key, Command: encodeTxn(new(only(put(string(letter), "1"))), view{})}}, Total: 2, Home: key, ResultBytes: 1 << 10},
			}
			must(t, m.Apply([]shard.Command{{Number: uint64(letter), Data: q.Append(txnfmt.Begin(0))}}))
		}
		must(t, m.Commit(shard.Mark{Index: index}))
	}
	imageOf := func(m *machine) []byte {
		s, err := m.Snapshot()
		must(t, err)
		defer s.Close()
		var image bytes.Buffer
		_, err = s.WriteTo(&image)
		must(t, err)
		return image.Bytes()
	}
	var dbs [2]*DB
	for i := range dbs {
		db, err := OpenDB(t.TempDir(), Config{Logger: quiet})
		must(t, err)
		defer db.Close()
		dbs[i] = db
	}
	paged, plain := open(dbs[0]), open(dbs[1])
	vote(paged, 2, "abcd")
	vote(plain, 1, "ab")
	vote(plain, 2, "cd")
	image := imageOf(paged)
	if other := imageOf(plain); !bytes.Equal(image, other) {
		t.Fatalf("replicas that committed at different points have the snapshots\n%q and\n%q", image, other)
	}

	vote(paged, 3, "wxyz")
	must(t, paged.Restore(bytes.NewReader(image)))
	must(t, paged.Commit(shard.Mark{Index: 4}))
	reopened := open(dbs[0])
	if p := reopened.participant; !p.Blocks(multishard.Lock{Key: "d"}) || p.Blocks(multishard.Lock{Key: "z"}) {
		t.Fatal("a restored replica's locks are not those of its snapshot")
	}

	vote(reopened, 5, "wxyz")
	must(t, reopened.Destroy())
	vote(open(dbs[0]), 1, "")
	if !open(dbs[0]).participant.Idle() {
		t.Fatal("a destroyed replica has left votes")
	}
}
