package replica

import "testing"

// Each spare takes another shard's call, which a stalled disk holds too.
func TestAStalledDiskDoesNotUseUpTheThreads(t *testing.T) {
	const threadLimit = 10_000
	m := &Machine{shared: new(Shared)}
	held := 0
	for range 10 * StuckTicks {
		_, spares := m.shared.Watchdog.Tick()
		for ; held < 4+spares[ApplyPool]; held++ {
			m.beginMonitor(new(callMonitor), ApplyPool).enter(methodCommit)
		}
		if held*int(Pools) >= threadLimit {
			t.Fatalf("%d goroutines of one pool are held", held)
		}
	}
}
