package kv

import (
	"bytes"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
)

// An interval is the keys from one up to an end, which it leaves out. A nil end is none.
type interval struct{ from, end []byte }

func intervalOf(r ops.Range) interval {
	keys := interval{r.From, pebbledb.PrefixEnd(r.Prefix)}
	if bytes.Compare(r.Prefix, r.From) > 0 {
		keys.from = r.Prefix
	}
	if len(r.End) > 0 && !keys.endsBy(r.End) {
		keys.end = r.End
	}
	return keys
}

func (i interval) startsAfter(key []byte) bool { return bytes.Compare(key, i.from) < 0 }
func (i interval) endsBy(key []byte) bool      { return i.end != nil && bytes.Compare(key, i.end) >= 0 }
func (i interval) empty() bool                 { return i.endsBy(i.from) }
