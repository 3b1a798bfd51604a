package oslimit

import (
	"math"
	"runtime/debug"
	"testing"
)

func TestMemorySharesFollowTheRuntimesLimit(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(-1))
	for limit, want := range map[int64]int64{math.MaxInt64: 512 << 20, 1 << 30: 128 << 20, 128 << 20: minMemoryShare} {
		if debug.SetMemoryLimit(limit); MemoryShare(512<<20) != want {
			t.Errorf("the share of %d bytes is %d, want %d", limit, MemoryShare(512<<20), want)
		}
	}
}
