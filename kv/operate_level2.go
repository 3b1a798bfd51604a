package kv

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// checkLevel keeps out of the log the operations that would stop a replica of the
// first release.
func (s *Store) checkLevel(txn *ops.Txn) error {
	if slices.ContainsFunc(txn.Ops, func(o ops.Op) bool { return o.Kind > ops.Expire }) && s.host.Level() < 2 {
		return fmt.Errorf("copying, renewing, setting bits and adding floats need level 2: %w", shard.ErrNeedsUpgrade)
	}
	return nil
}

// copyFrom gives a key the value and the expiry of another, if that exists.
func (x *execution) copyFrom(o *ops.Op, c *txnRecord) (changed bool, err error) {
	source, err := x.load(o.Value, true)
	if err != nil || source.version == 0 {
		return false, err
	}
	c.value, c.owned, c.expires = source.value, source.owned, source.expires
	x.store(o, c, true)
	return true, nil
}

// bitAt counts from the highest bit of the first byte. Past the end it is zero.
func bitAt(value []byte, n int64) int64 {
	if n/8 >= int64(len(value)) {
		return 0
	}
	return int64(value[n/8]>>(7-n%8)) & 1
}

// withBit returns a copy of value, grown as needed, in which bit n is set or clear.
func withBit(value []byte, n int64, set bool) ([]byte, ops.Refusal) {
	var b byte
	if n/8 < int64(len(value)) {
		b = value[n/8]
	}
	mask := byte(0x80) >> (n % 8)
	if b &^= mask; set {
		b |= mask
	}
	return overwrite(value, n/8, []byte{b})
}
