package kv

import (
	"bytes"

	"github.com/rafthost/raft-host/kv/ops"
)

// An interval is the keys from one up to an end, which it leaves out. A nil end is none.
type interval struct{ from, end []byte }

func intervalOf(r ops.Range) interval {
	keys := interval{r.From, prefixEnd(r.Prefix)}
	if bytes.Compare(r.Prefix, r.From) > 0 {
		keys.from = r.Prefix
	}
	if len(r.End) > 0 && !keys.endsBy(r.End) {
		keys.end = r.End
	}
	return keys
}

// prefixEnd returns the lowest key after all that have the prefix, or nil if there is none.
func prefixEnd(prefix []byte) []byte {
	for i := len(prefix) - 1; i >= 0; i-- {
		if prefix[i] != 0xff {
			return append(prefix[:i:i], prefix[i]+1)
		}
	}
	return nil
}

func (i interval) startsAfter(key []byte) bool { return bytes.Compare(key, i.from) < 0 }
func (i interval) endsBy(key []byte) bool      { return i.end != nil && bytes.Compare(key, i.end) >= 0 }
func (i interval) empty() bool                 { return i.endsBy(i.from) }
