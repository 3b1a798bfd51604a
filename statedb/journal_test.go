package statedb

import (
	"bytes"
	"testing"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// lock has a transaction vote for each of some letters. A commit of four begins a journal, and one of fewer does not.
func (d driver) lock(t *testing.T, letters string) {
	t.Helper()
	for _, letter := range letters {
		key := string(letter)
		q := txnfmt.Request{
			Op: txnfmt.Prepare, Attempt: txnfmt.Attempt{ID: txnfmt.ID{Born: uint64(letter), Nonce: 1}, Time: 1}, First: key, Last: key,
			Proposal: &txnfmt.Proposal{Parts: []txnfmt.Part{{Key: key}}, Total: 2, Home: key, ResultBytes: 1 << 10},
		}
		_, err := d.ApplyTransaction(q.Append(txnfmt.Begin(0)), shard.Stamp{Number: uint64(letter)}, nil)
		must(t, err)
	}
}

func TestAJournalIsInNoSnapshotAndOutlastsNoReplica(t *testing.T) {
	db := testDB(t, memfs.New())
	paged, plain := drive(t, db, wholeSpace), drive(t, testDB(t, memfs.New()), wholeSpace)
	paged.lock(t, "abcd")
	must(t, paged.commit(2))
	for i, letters := range []string{"ab", "cd"} {
		plain.lock(t, letters)
		must(t, plain.commit(uint64(1+i)))
	}
	image, err := bytesOf(paged.Snapshot())
	must(t, err)
	if other, err := bytesOf(plain.Snapshot()); err != nil || !bytes.Equal(image, other) {
		t.Fatalf("replicas that committed at different points have the snapshots\n%q and\n%q: %v", image, other, err)
	}

	paged.lock(t, "wxyz")
	must(t, paged.commit(3))
	must(t, paged.install(4, image))
	reopened := drive(t, db, wholeSpace)
	if p := reopened.participant; !p.Blocks(multishard.Lock{Key: "d", Write: true}) || p.Blocks(multishard.Lock{Key: "z", Write: true}) {
		t.Fatal("a restored replica's locks are not those of its snapshot")
	}

	reopened.lock(t, "wxyz")
	must(t, reopened.commit(5))
	must(t, reopened.Destroy())
	if !drive(t, db, wholeSpace).participant.Idle() {
		t.Fatal("a destroyed replica has left votes")
	}
}
