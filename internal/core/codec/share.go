package codec

import (
	"fmt"
	"iter"

	"github.com/rafthost/raft-host/shard"
)

// Shares yields the shard and the size of each item in a batch of records, or in
// a frame past its header, as this package wrote them. Every such item begins
// with its shard.
func Shares(b []byte) iter.Seq2[shard.ID, int] {
	return func(yield func(shard.ID, int) bool) {
		for c := NewCursor(b); c.More(); {
			_, _, item := c.field()
			fields := NewCursor(item)
			if num, id, _ := fields.field(); num == 1 && !yield(shard.ID(id), len(item)) {
				return
			}
		}
	}
}

// addTraced insists on a whole context, so that a mark takes about as much room in
// memory as it did in the frame.
func (m *Message) addTraced(b []byte) error {
	var mark TracedEntry
	whole := false
	c := NewCursor(b)
	for c.More() {
		switch num, v, b := c.field(); num {
		case 1:
			mark.Index = v
		case 2:
			whole = len(b) == len(mark.Trace)
			copy(mark.Trace[:], b)
		}
	}
	if !whole {
		c.Fail(fmt.Errorf("%w: a mark without a trace context", ErrMalformed))
	}
	m.Traced = append(m.Traced, mark)
	return c.Err()
}
