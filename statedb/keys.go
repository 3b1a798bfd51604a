package statedb

import (
	"strings"

	"github.com/rafthost/raft-host/internal/pebbledb"
)

// A Range is the keys from Start up to End, which it leaves out. An empty End is no
// bound, so the zero Range is every key.
type Range struct{ Start, End string }

// Prefix returns the range of the keys that start with p.
func Prefix(p string) Range { return Range{p, string(pebbledb.PrefixEnd([]byte(p)))} }

func (r Range) contains(key string) bool { return r.Start <= key && (r.End == "" || key < r.End) }

func (r Range) isEmpty() bool { return r.End != "" && r.End <= r.Start }

func (r Range) covers(part Range) bool {
	return r.Start <= part.Start && (r.End == "" || part.End != "" && part.End <= r.End)
}

// Both start with a zero byte, and no shard starts at a key that has one. So a key made
// of parts is on the same side of every split as its first part.
const (
	partSeparator = "\x00\x01"
	escapedZero   = "\x00\xff"
)

// Key joins parts, which may hold any bytes, into one key. Such keys sort by their first
// part, then by their second, and so on. Prefix(Key(a, "")) is all the keys that have the
// first part a and further parts.
//
// In a key space, the key always belongs to the shard that owns its first part.
func Key(parts ...string) string {
	var key strings.Builder
	for i, part := range parts {
		if i > 0 {
			key.WriteString(partSeparator)
		}
		key.WriteString(strings.ReplaceAll(part, "\x00", escapedZero))
	}
	return key.String()
}

// Parts is the inverse of [Key].
func Parts(key string) []string {
	parts := strings.Split(key, partSeparator)
	for i, part := range parts {
		parts[i] = strings.ReplaceAll(part, escapedZero, "\x00")
	}
	return parts
}

func hasZero(s string) bool { return strings.Contains(s, "\x00") }
