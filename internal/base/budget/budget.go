// Package budget bounds the memory that many goroutines share.
package budget

import "sync/atomic"

// Bytes counts the bytes in use against a limit.
type Bytes struct {
	Limit int64
	used  atomic.Int64
}

// Add counts n bytes as used whatever the limit, or as freed if n is negative.
func (b *Bytes) Add(n int) { b.used.Add(int64(n)) }

// Take counts n bytes as used if they fit, and reports whether they do.
func (b *Bytes) Take(n int) bool {
	if b.used.Add(int64(n)) > b.Limit {
		b.Add(-n)
		return false
	}
	return true
}

// Used returns the bytes in use.
func (b *Bytes) Used() int64 { return b.used.Load() }

// Exceeded reports whether more than the limit is in use.
func (b *Bytes) Exceeded() bool { return b.Used() > b.Limit }
