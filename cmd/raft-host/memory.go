package main

import (
	"math"
	"os"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/rafthost/raft-host/internal/daemon"
)

// memoryLimits are what the process's surroundings allow, in bytes. Zero is no limit.
type memoryLimits struct{ container, runtime int64 }

func findMemoryLimits() (l memoryLimits) {
	if bytes, err := memlimit.FromCgroup(); err == nil && bytes < math.MaxInt64 { // it fails where there is no limit
		l.container = int64(bytes)
	}
	if bytes := debug.SetMemoryLimit(-1); os.Getenv("GOMEMLIMIT") != "" && bytes < math.MaxInt64 {
		l.runtime = bytes
	}
	return l
}

// defaultFor returns the memory of each of the process's hosts when --memory-mib is not given.
func (l memoryLimits) defaultFor(hosts int, cacheBytes int64) int64 {
	total := l.container
	if l.runtime != 0 && (total == 0 || l.runtime < total) {
		total = l.runtime
	}
	if total == 0 {
		return daemon.DefaultMemoryBytes + daemon.CacheMemory(cacheBytes)
	}
	return total / int64(hosts)
}

// limitMemory gives each of the process's hosts its share of the memory, and sets Go's
// limit to match, unless GOMEMLIMIT has set it.
func limitMemory(cfg *daemon.Config, hosts int) {
	if cfg.MemoryBytes /= int64(hosts); cfg.MemoryBytes == 0 {
		cfg.MemoryBytes = findMemoryLimits().defaultFor(hosts, cfg.CacheBytes)
	}
	if lacking := daemon.MinMemoryBytes - cfg.BudgetedMemory(); lacking > 0 {
		cfg.Host.Logger.Warn("a host has too little memory to stay within it under overload",
			"mib", cfg.MemoryBytes>>20, "needed_mib", (cfg.MemoryBytes+lacking)>>20)
	}
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(cfg.RuntimeMemoryLimit() * int64(hosts))
	}
}
