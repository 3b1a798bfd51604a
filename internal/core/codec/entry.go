package codec

import (
	"bytes"
	"fmt"
	"math"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/rafthost/raft-host/internal/core/raft"
)

func appendEntries(b []byte, num protowire.Number, entries []raft.Entry) []byte {
	for i := range entries {
		e := &entries[i]
		var start int
		b, start = open(b, num)
		b = appendUint(b, 1, e.Term)
		b = appendUint(b, 2, uint64(e.Kind))
		b = appendBytes(b, 3, e.Data)
		if e.Config != nil {
			b = appendMessage(b, 4, configToWire(e.Config))
		}
		b = finish(b, start)
	}
	return b
}

// decodeEntry copies the entry's data, so that a small entry that stays in a
// log does not keep a whole frame alive.
func decodeEntry(b []byte, index uint64) (raft.Entry, error) {
	e := raft.Entry{Index: index}
	c := NewCursor(b)
	for c.More() {
		switch num, v, b := c.field(); num {
		case 1:
			e.Term = v
		case 2:
			e.Kind = raft.EntryKind(min(v, math.MaxUint8))
		case 3:
			e.Data = bytes.Clone(b)
		case 4:
			var err error
			e.Config, err = decodeConfig(b)
			c.Fail(err)
		}
	}
	if e.Term == 0 || (e.Kind == raft.EntryConfig) != (e.Config != nil) || e.Config != nil && e.Config.Index != index {
		c.Fail(fmt.Errorf("%w: entry %d", ErrMalformed, index))
	}
	return e, c.Err()
}
