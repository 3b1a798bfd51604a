package daemon

import "testing"

func TestBudgetsFitInTheMemory(t *testing.T) {
	for _, c := range []Config{{MemoryBytes: MinMemoryBytes}, {MemoryBytes: 64 << 30}, {MemoryBytes: 4 << 30, CacheBytes: 2 << 30}} {
		p := c.memoryPlan()
		connections := int64(p.redisConnections*redisConnectionBytes + p.apiConnections*apiConnectionBytes)
		if sum := p.host + p.clients + p.cache + p.cache/8 + connections; sum > c.MemoryBytes || c.RuntimeMemoryLimit() >= c.MemoryBytes {
			t.Errorf("%d bytes are shared as %+v, with %d for the runtime", c.MemoryBytes, p, c.RuntimeMemoryLimit())
		}
	}
	// Of the 9 GiB that this cache takes with its index, the memory's own share covers 576 MiB.
	large := Config{MemoryBytes: 16 << 30, CacheBytes: 8 << 30}
	if got, want := large.memoryPlan().clients, int64(7<<30+576<<20)/4; got != want {
		t.Errorf("beside a large cache the clients have %d bytes, want %d", got, want)
	}
	p := new(Config).memoryPlan()
	if p.host != 256<<20 || p.cache != 64<<20 || p.redisConnections < maxRedisConnections || p.apiConnections < 4096 {
		t.Errorf("the default memory is shared as %+v", p)
	}
}
