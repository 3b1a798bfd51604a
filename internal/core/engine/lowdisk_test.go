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
	cl := newCluster(t, 3, smallMemory, keepLog, atLevel(2))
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
		cl := newCluster(t, 3, atLevel(2))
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

func TestAFullHostIsSentNoSnapshotUntilItIsNeededOrHasRoom(t *testing.T) {
	for _, end := range []string{"needed", "room"} {
		cl := newCluster(t, 3, smallMemory, atLevel(2))
		a, b, c := cl.abc()
		cl.create(onDisk, 1, 1, a, b, c)
		cl.lowOnDisk(true, c)
		writes := a.fill(1<<20, 1)
		cl.tick(5 * timeout)
		if n := c.saw(replica.SnapshotInstalled); n != 0 {
			t.Fatalf("the full host stored %d snapshots", n)
		}
		if end == "needed" {
			b.crash()
		} else {
			cl.lowOnDisk(false)
		}
		a.write(1)
		cl.agree(1, writes+1, a, c)
		if n := c.saw(replica.SnapshotInstalled); n != 1 {
			t.Errorf("%s: the host caught up by %d snapshots", end, n)
		}
	}
}

// The full host has dropped the entries of the change, so its own configuration is out of date.
func TestAFullHostTakesEntriesWhenAChangeThatItMissedNeedsIt(t *testing.T) {
	for _, change := range []string{"shrink", "replace"} {
		t.Run(change, func(t *testing.T) {
			cl := newCluster(t, 4, atLevel(2))
			a, b, c := cl.abc()
			d := cl.hosts[3]
			cl.leaveLeadersBe()
			cl.create(onDisk, 1, 1, a, b, c)
			cl.lowOnDisk(true, c)
			a.write(1)
			if change == "shrink" {
				a.change(1, []*host{a, c})
			} else {
				a.change(1, []*host{a, c, d})
				d.crash()
			}
			a.write(1)
			cl.agree(1, 2, a, c)
		})
	}
}

func TestAtLevelOneAFullHostTakesEveryEntry(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	cl.lowOnDisk(true, c)
	a.write(1)
	cl.agree(1, 1, a, b, c)
}
