package daemon

import "cmp"

// The sizes of a daemon's memory.
const (
	DefaultMemoryBytes = 2 << 30
	// MinMemoryBytes holds the largest request and its reply, with the copies that
	// replication makes. The budgets do not shrink below those of this size.
	MinMemoryBytes = 512 << 20
)

const (
	// programBytes is the code, and the buffers that Go's runtime does not count.
	programBytes = 48 << 20
	// memTablesBytes is what the store holds beside its block cache.
	memTablesBytes = 48 << 20
	// cacheShare is how many times larger the memory is than the default block cache.
	cacheShare = 32
	// These are about what a connection holds without charging it to the clients' budget.
	redisConnectionBytes, apiConnectionBytes = 48 << 10, 64 << 10
)

// A memoryPlan shares a daemon's memory among its parts. They seldom peak together, and
// what they leave is the room that Go's collector needs.
type memoryPlan struct {
	// host is host.Config.MemoryBytes, clients is for the requests and replies of both
	// fronts, and cache is the store's block cache.
	host, clients, cache             int64
	redisConnections, apiConnections int
}

// CacheMemory returns what a block cache takes, with the cache of the store's index.
func CacheMemory(cacheBytes int64) int64 { return cacheBytes + cacheBytes/8 }

// BudgetedMemory returns the memory from which the budgets follow. A cache that is larger
// than its share comes out of it.
func (c *Config) BudgetedMemory() int64 {
	total := cmp.Or(c.MemoryBytes, DefaultMemoryBytes)
	return total - max(CacheMemory(c.CacheBytes)-CacheMemory(total/cacheShare), 0)
}

func (c *Config) memoryPlan() memoryPlan {
	total := max(c.BudgetedMemory(), MinMemoryBytes)
	cache := cmp.Or(c.CacheBytes, total/cacheShare)
	return memoryPlan{
		host: cmp.Or(c.Host.MemoryBytes, total/8), clients: total / 4, cache: cache,
		redisConnections: int(total / 4 / redisConnectionBytes), apiConnections: int(total / 8 / apiConnectionBytes),
	}
}

// RuntimeMemoryLimit returns the limit for Go's runtime that keeps the daemon's resident
// memory within MemoryBytes. It leaves a margin, since the limit is a soft one.
func (c *Config) RuntimeMemoryLimit() int64 {
	total := cmp.Or(c.MemoryBytes, DefaultMemoryBytes)
	limit := total - total/10 - programBytes
	if storeAllocatesInC { // the index's cache is on Go's heap either way
		limit -= c.memoryPlan().cache + memTablesBytes
	}
	return max(limit, total/4)
}
