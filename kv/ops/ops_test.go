package ops_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
)

func Example() {
	transfer := ops.Txn{Ops: []ops.Op{
		{Kind: ops.Increment, Key: []byte("{ann}:savings"), N: -5},
		{Kind: ops.Increment, Key: []byte("{ann}:spending"), N: 5},
	}}
	slot, err := transfer.Check()
	fmt.Println(slot == ops.Slot([]byte("ann")), err)

	transfer.Ops[1].Key = []byte("{bob}:spending")
	_, err = transfer.Check()
	fmt.Println(err)
	// Output:
	// true <nil>
	// keys are in different slots: give them the same {tag}
}

func TestSlotsAreRedisClusters(t *testing.T) {
	// 0x31c3 is CRC-16/XMODEM's check value.
	for key, want := range map[string]int{"123456789": 0x31c3, "": 0, "foo": 12182, "bar": 5061, "a{foo}{bar}": 12182} {
		if got := ops.Slot([]byte(key)); got != want {
			t.Errorf("%q is in slot %d, want %d", key, got, want)
		}
	}
	for key, want := range map[string]string{"a{}{b}": "", "a{{b}}": "{b", "a{b": "", "}{b}": "b"} {
		if got := ops.Tag([]byte(key)); string(got) != want {
			t.Errorf("%q has the tag %q, want %q", key, got, want)
		}
	}
}

func TestSlotKeysRiseAndRoundTrip(t *testing.T) {
	for slot := range ops.Slots {
		start, end := ops.SlotKey(slot), ops.SlotKey(slot+1)
		if first, last := ops.SlotSpan(start, end); start >= end || first != slot || last != slot {
			t.Fatalf("slot %d is %q to %q, which is %d to %d", slot, start, end, first, last)
		}
	}
}

func TestCheck(t *testing.T) {
	one := func(o ops.Op) ops.Txn { return ops.Txn{Ops: []ops.Op{o}} }
	key, value := make([]byte, ops.MaxKeyBytes+1), make([]byte, ops.MaxValueBytes+1)
	for i, c := range []struct {
		txn  ops.Txn
		want error
	}{
		{one(ops.Op{Kind: ops.Put, Key: key[1:], Value: value[1:]}), nil},
		{one(ops.Op{Kind: ops.Get, Key: key}), ops.ErrKeyTooLarge},
		{one(ops.Op{Kind: ops.Put, Value: value}), ops.ErrValueTooLarge},
		{one(ops.Op{}), ops.ErrInvalid},
		{one(ops.Op{Kind: ops.SetRange, N: -1}), ops.ErrInvalid},
		{one(ops.Op{Kind: ops.Increment, Expiry: ops.After(1e9)}), ops.ErrInvalid},
		{one(ops.Op{Kind: ops.SetBit, N: -1}), ops.ErrInvalid},
		{one(ops.Op{Kind: ops.ClearBit, N: -1}), ops.ErrInvalid},
		{one(ops.Op{Kind: ops.Copy, Value: []byte("k")}), ops.ErrCrossSlot},
		{ops.Txn{}, ops.ErrInvalid},
		{ops.Txn{Ops: []ops.Op{{Kind: ops.Put}}, Consistency: ops.Stale}, ops.ErrInvalid},
		{ops.Txn{Ops: []ops.Op{{Kind: ops.Put}}, Guards: []ops.Guard{{Key: []byte("k")}}}, ops.ErrCrossSlot},
		{ops.Txn{Guards: make([]ops.Guard, ops.MaxOps+1)}, ops.ErrTxnTooLarge},
	} {
		if _, err := c.txn.Check(); !errors.Is(err, c.want) {
			t.Errorf("case %d: got %v, want %v", i, err, c.want)
		}
	}
}
