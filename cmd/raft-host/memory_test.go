package main

import "testing"

func TestDefaultMemoryRespectsTheProcesssLimits(t *testing.T) {
	const gib = 1 << 30
	for _, c := range []struct {
		limits      memoryLimits
		hosts       int
		cache, want int64
	}{
		{memoryLimits{}, 3, 0, 2 * gib},
		{memoryLimits{}, 1, 8 * gib, 11 * gib},
		{memoryLimits{container: gib}, 1, 0, gib},
		{memoryLimits{container: 3 * gib}, 3, 0, gib},
		{memoryLimits{container: 8 * gib, runtime: gib}, 1, 0, gib},
		{memoryLimits{container: gib, runtime: 8 * gib}, 1, 0, gib},
	} {
		if got := c.limits.defaultFor(c.hosts, c.cache); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
