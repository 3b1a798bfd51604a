package kv

import (
	"bytes"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
)

func TestCostFollowsTheValuesThatARequestTouches(t *testing.T) {
	const size = 1 << 20
	r := newReplica(t)
	must(t, r.db.enableIndexes())
	s, large := &Store{db: r.db}, []byte("large")
	r.do(put("large", strings.Repeat("x", size)))
	expect := func(o ops.Op, work, reply int) {
		t.Helper()
		if c := s.Cost(&ops.Txn{Ops: []ops.Op{o}}); c.Work/size != work || c.Reply/size != reply {
			t.Errorf("operation %d on %q costs %+v, want %d MiB of work and %d of reply", o.Kind, o.Key, c, work, reply)
		}
	}
	expect(ops.Op{Kind: ops.SetRange, Key: []byte("new"), N: ops.MaxValueBytes - 1, Value: []byte("x")}, 8, 0)
	expect(ops.Op{Kind: ops.SetBit, Key: []byte("new"), N: 8 * 4 * size}, 4, 0)
	expect(ops.Op{Kind: ops.Append, Key: large, Value: []byte("x")}, 1, 0)
	expect(ops.Op{Kind: ops.Copy, Key: []byte("new"), Value: large}, 1, 0)
	expect(ops.Op{Kind: ops.GetRange, Key: large, End: 9}, 1, 0)
	expect(on(ops.Get, "large"), 1, 1)
	expect(on(ops.Stat, "large"), 0, 0)
	expect(put("large", "small"), 0, 0)
	r.do(put("large", "small"))
	expect(on(ops.Get, "large"), 0, 0)
}

func TestLongReadsGoToAViewOfOneInstant(t *testing.T) {
	r := newReplica(t)
	must(t, r.db.enableIndexes())
	r.do(put("large", strings.Repeat("x", 1<<20)))
	r.do(put("small", "x"))
	r.commit()
	get := func(key string, room byte) []byte {
		return encodeTxn(&ops.Txn{Ops: []ops.Op{on(ops.Get, key), on(ops.Stat, key)}}, view{room: room})
	}
	if r.IsLong(get("small", shortRoom)) {
		t.Error("a read of one small key is long")
	}
	part := encodeTxn(&ops.Txn{Ops: []ops.Op{{Kind: ops.GetRange, Key: []byte("large")}}}, view{room: shortRoom})
	if reply, err := r.Query(part); err != nil || reply[0] != statusNoRoom {
		t.Errorf("a large value was read in line with the writes: %q, %v", reply, err)
	}
	list, count := listQuery{span: allSlots, limit: 10, inline: 10, share: 4 << 20}, countQuery{span: allSlots}
	queries := [][]byte{get("large", 0), list.encode(typeScanRange, view{}), count.encode(typeCountRange, view{}), count.encode(typeCount, view{})}
	var answers [][]byte
	for _, q := range queries {
		answer, err := r.Query(q)
		must(t, err)
		answers = append(answers, answer)
	}
	v, err := r.View()
	must(t, err)
	r.do(on(ops.Delete, "large"))
	r.commit()
	r.command(allSlots.appendTo([]byte{typeFlush}))
	r.commit()
	for i, q := range queries {
		if got, err := v.Query(t.Context(), q); err != nil || !r.IsLong(q) || !bytes.Equal(got, answers[i]) {
			t.Errorf("query %d: got %.40q, %v, want %.40q; long is %v", i, got, err, answers[i], r.IsLong(q))
		}
	}
	must(t, v.Close())
}
