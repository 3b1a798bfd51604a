package engine_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/replica"
)

func (c *cluster) lowOnDisk(full bool, low ...*host) {
	for _, h := range c.hosts {
		if h.up() {
			h.SetLowDisks(replica.LowDisks{Hosts: hostIDs(low...), Full: full})
		}
	}
}

func TestAHostThatIsLowOnDiskStepsAsideAndComesBack(t *testing.T) {
	cl := newCluster(t, 3, smallMemory, keepLog)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	cl.lowOnDisk(false, a)
	cl.within(timeout, "a has handed over", func() bool { return b.leads(1) || c.leads(1) })
	a.write(1)
	cl.agree(1, 1, a, b, c)

	cl.lowOnDisk(true, a)
	last, term := a.status(1).Last, a.status(1).Term
	writes := 1 + a.fill(1<<20, 1)
	if s := a.status(1); s.Last != last || s.Term != term || a.read(1).Count != writes {
		t.Fatalf("a should store nothing, disturb nobody and read what is new:\n%s", cl.describe(1))
	}

	cl.lowOnDisk(false)
	cl.agree(1, writes, a, b, c)
	cl.within(5*timeout, "a leads again", func() bool { return a.leads(1) })
}

func TestAFullHostTakesEntriesWhenItsShardNeedsIt(t *testing.T) {
	for _, other := range []string{"down", "low"} {
		cl := newCluster(t, 3)
		a, b, c := cl.abc()
		cl.create(onDisk, 1, 1, a, b, c)
		cl.lowOnDisk(true, c)
		a.write(1)
		if other == "down" {
			b.crash()
		} else {
			cl.lowOnDisk(true, b, c)
		}
		a.write(1)
		cl.agree(1, 2, a, c)
	}
}
