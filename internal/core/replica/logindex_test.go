package replica

import (
	"math/rand/v2"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wal"
)

// Each record is of a term of its own, and may overwrite all or part of earlier ones.
func TestAReadGivesNoEntryThatWasOverwritten(t *testing.T) {
	log, err := wal.Open(memfs.New(), "log", wal.Options{SegmentBytes: 64 << 10}, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = log.Close() }()
	random := rand.New(rand.NewPCG(1, 2))
	var index logIndex
	var terms []uint64 // of the entries from index 1 on
	for term := uint64(1); term <= 200; term++ {
		terms = terms[:max(0, len(terms)-random.IntN(4))]
		record := codec.Record{Shard: 1, Replica: 1}
		for range 1 + random.IntN(5) {
			terms = append(terms, term)
			record.Entries = append(record.Entries, raft.Entry{Index: uint64(len(terms)), Term: term})
		}
		payload := codec.AppendRecord(nil, &record)
		at, err := log.Append(payload)
		if err != nil {
			t.Fatal(err)
		}
		index.add(record.FirstReplaced(), wal.Part{Batch: at, Bytes: uint32(len(payload))})

		after := random.IntN(len(terms))
		want := terms[after : after+1+random.IntN(len(terms)-after)]
		entries, err := index.plan(uint64(after), uint64(after+len(want))).Run(log)
		if err != nil || len(entries) != len(want) {
			t.Fatalf("a read of %d entries after %d gave %d, and %v", len(want), after, len(entries), err)
		}
		for i, e := range entries {
			if e.Index != uint64(after+1+i) || e.Term != want[i] {
				t.Fatalf("entry %d of term %d was read as entry %d of term %d", after+1+i, want[i], e.Index, e.Term)
			}
		}
	}
}
