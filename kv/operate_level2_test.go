package kv

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// The sums are those of Redis 7.0 on x86. They are in the log's meaning, so they must never change.
func TestFloatsAddAsInRedis(t *testing.T) {
	for _, c := range []struct {
		value, by, want string
		err             ops.Refusal
	}{
		{"0.1", "0.2", "0.3", 0},
		{"10.50", "0.1", "10.6", 0},
		{"5.0e3", "2.0E2", "5200", 0},
		{"0", "1.234567890123456789012", "1.23456789012345679", 0},
		{"0x.8", "-0x1p-2", "0.25", 0},
		{"010", "5.", "15", 0},
		{"-1e-18", "0e99999999999999999999", "0", 0},
		{"0", "2e-4951", "0", 0},
		{"0", "1e-4951", "", ops.ErrNotNumber},
		{"0", "1e5000", "", ops.ErrNotNumber},
		{"0", "1e99999999999999999999", "", ops.ErrNotNumber},
		{"", "1", "", ops.ErrNotNumber},
		{"1 ", "1", "", ops.ErrNotNumber},
		{"1", "1/2", "", ops.ErrNotNumber},
		{"1", "nan", "", ops.ErrNotNumber},
		{"inf", "-Infinity", "", ops.ErrNotFinite},
		{"1.1e4932", "1.1e4932", "", ops.ErrNotFinite},
	} {
		sum, err := new(execution).incrementFloat(&txnRecord{record: record{version: 1, value: []byte(c.value)}}, []byte(c.by))
		if string(sum) != c.want || err != c.err {
			t.Errorf("%q + %q = %q, %v; want %q, %v", c.value, c.by, sum, err, c.want, c.err)
		}
	}
}

func TestSmallOperationsThatCostMuchAreBounded(t *testing.T) {
	r := newReplica(t)
	r.do(ops.Op{Kind: ops.SetBit, Key: []byte("{k}big"), N: 8*ops.MaxValueBytes - 1})
	for _, c := range []struct {
		op    ops.Op
		times int
		want  error
	}{
		{ops.Op{Kind: ops.SetBit, N: math.MaxInt64}, 1, ops.ErrValueTooLarge},
		{ops.Op{Kind: ops.Copy, Key: []byte("k"), Value: []byte("{k}big")}, 9, ops.ErrTxnTooLarge},
		{ops.Op{Kind: ops.IncrementFloat, Value: []byte("1e-4900")}, 1000, ops.ErrTxnTooLarge},
	} {
		if _, err := r.run(ops.Txn{Ops: slices.Repeat([]ops.Op{c.op}, c.times)}); !errors.Is(err, c.want) {
			t.Errorf("%d of kind %d: got %v, want %v", c.times, c.op.Kind, err, c.want)
		}
	}
}

func TestNewKindsOfOperationWaitForLevel2(t *testing.T) {
	ctx, nodes := startNodesUpTo(t, t.TempDir(), "abc", 1, 1)
	for kind := ops.Copy; kind <= ops.IncrementFloat; kind++ {
		txn := ops.Txn{Ops: []ops.Op{{Kind: ops.Put}, {Kind: kind}}, Partial: true}
		if _, err := nodes[0].Do(ctx, txn); !errors.Is(err, shard.ErrNeedsUpgrade) {
			t.Errorf("kind %d: %v", kind, err)
		}
	}
	if _, err := nodes[0].Get(ctx, nil); !errors.Is(err, ops.ErrNotFound) {
		t.Errorf("part of a refused transaction ran: %v", err)
	}
}
