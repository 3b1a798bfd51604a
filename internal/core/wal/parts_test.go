package wal

import (
	"bytes"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

func TestAnyPartOfABatchReadsBackUntilItIsReleased(t *testing.T) {
	l, _ := open(t, memfs.New())
	random := seeded(1)
	var parts []Part
	var want [][]byte
	for i := 0; l.Extent().Current < 6; i++ {
		b := payload(i, 1+random.IntN(4*bodyBytes))
		at, err := l.Append(b)
		check(t, err)
		from := random.IntN(len(b))
		to := from + 1 + random.IntN(len(b)-from)
		parts = append(parts, Part{at, uint32(from), uint32(to - from)}, Part{at, 0, uint32(len(b))})
		want = append(want, b[from:to], b)
	}
	var got [][]byte
	check(t, l.ReadParts(parts, func(b []byte) error {
		got = append(got, bytes.Clone(b))
		return nil
	}))
	wantBatches(t, got, want)

	i := 0
	check(t, l.Scan(func(at Batch, _ []byte) error {
		if at != parts[i].Batch {
			t.Errorf("Scan puts a batch at %v, and Append put it at %v", at, parts[i].Batch)
		}
		i += 2
		return nil
	}))

	check(t, l.Release(6))
	writeUntil(t, l, 12) // the released files are used again
	if l.ReadParts(parts[:1], func([]byte) error { return nil }) == nil {
		t.Error("a released part was read")
	}
}
