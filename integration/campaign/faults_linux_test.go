package campaign

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

const (
	kill      = "kill"
	pause     = "pause"
	partition = "partition"
	longLink  = "longlink"
	loss      = "loss"

	// Faults last from well under an election timeout to many, and often overlap.
	maxFault, maxGap = 5 * time.Second, 4 * time.Second
	// A long link or a loss lasts so many times as long, for copies and other faults to meet it.
	longFaultFactor = 3
)

// A fault is one that is in force.
type fault struct {
	kind, text string
	hosts      []*harness.Host // that it has killed, paused or destroyed
	began      int64
	ends       time.Time
	// mend ends it, and reports whether it had any effect.
	mend func() bool
}

// A nemesis kills, pauses and parts hosts, from the test's goroutine.
type nemesis struct {
	*round
	random *rand.Rand
	active []fault
	// lossDue, unless zero, is when a host is lost. A second loss could take a shard's quorum.
	lossDue time.Time
	// programs, unless nil, are the binaries of which a killed host comes back with either.
	programs []string
}

// run deals faults from a shuffled deck, so that each kind comes soon, until ctx
// ends. Then it mends them all.
func (n *nemesis) run(ctx context.Context) {
	var deck []string
	for ctx.Err() == nil && !n.t.Failed() {
		if len(deck) == 0 {
			deck = []string{kill, kill, pause, partition, partition, longLink}
			n.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		if !n.lossDue.IsZero() && time.Now().After(n.lossDue) {
			n.lossDue = time.Time{}
			n.inflict(loss)
		}
		if slices.Contains(n.faults, deck[0]) {
			n.inflict(deck[0])
		}
		deck = deck[1:]
		for next := time.Now().Add(n.upTo(maxGap)); time.Now().Before(next); time.Sleep(20 * time.Millisecond) {
			n.mend(func(f fault) bool { return time.Now().After(f.ends) })
		}
	}
	n.mend(func(fault) bool { return true })
}

func (n *nemesis) upTo(limit time.Duration) time.Duration {
	return time.Duration(n.random.Int64N(int64(limit)))
}

// inflict draws the same numbers whatever the cluster does, so that a seed always
// gives the same faults.
func (n *nemesis) inflict(kind string) {
	order := n.random.Perm(len(hostNames))
	// Mostly one host is hit, and now and then all.
	victims := order[:[]int{1, 1, 1, 1, 1, 2, 2, len(order)}[n.random.IntN(8)]]
	f := fault{kind: kind}
	if kind == loss {
		victims = victims[:1]
	}
	if kind == kill || kind == pause || kind == loss {
		for _, i := range victims {
			f.hosts = append(f.hosts, n.cluster.Hosts[i])
		}
	}
	n.mend(func(old fault) bool {
		return f.hosts == nil && old.kind == kind ||
			slices.ContainsFunc(old.hosts, func(h *harness.Host) bool { return slices.Contains(f.hosts, h) })
	})
	n.awaitBeat()
	time.Sleep(n.upTo(5 * time.Millisecond))
	f.began, f.ends, f.text = n.now(), time.Now().Add(n.upTo(maxFault)), namesOf(victims)
	switch kind {
	case kill:
		f.mend = n.kill(f.hosts)
	case pause:
		f.mend = n.pause(f.hosts)
	case loss:
		f.ends = time.Now().Add(longFaultFactor * time.Until(f.ends))
		f.mend = n.lose(f.hosts[0])
	case partition:
		f.text, f.mend = n.part(order)
	case longLink:
		f.ends = time.Now().Add(longFaultFactor * time.Until(f.ends))
		f.text, f.mend = "between all hosts", n.lengthen()
	}
	n.active = append(n.active, f)
}

func (n *nemesis) mend(due func(fault) bool) {
	n.active = slices.DeleteFunc(n.active, func(f fault) bool {
		if !due(f) {
			return false
		}
		if f.mend() {
			n.count(f.kind)
		}
		n.note(f.kind, f.began, f.kind+" "+f.text)
		return true
	})
}

// kill does not wait for a restart to finish, so the next fault may interrupt it.
func (n *nemesis) kill(hosts []*harness.Host) (mend func() bool) {
	for _, h := range hosts {
		n.requireRunning(h)
		h.Signal(syscall.SIGKILL)
		if n.programs != nil {
			h.Program = n.programs[n.random.IntN(len(n.programs))]
		}
	}
	return func() bool {
		for _, h := range hosts {
			h.Wait()
			n.spawn(h)
		}
		return true
	}
}

// lose destroys a host's data. What comes back is an empty host, which joins and takes its name.
func (n *nemesis) lose(h *harness.Host) (mend func() bool) {
	restart := n.kill([]*harness.Host{h})
	h.Wait()
	must(n.t, os.RemoveAll(h.Dir))
	var others []string
	for _, other := range n.cluster.Hosts {
		if other != h {
			others = append(others, other.Peer)
		}
	}
	founding := slices.Index(h.Args, "--bootstrap")
	h.Args = slices.Replace(h.Args, founding, founding+2, "--join", strings.Join(others, ","))
	return restart
}

func (n *nemesis) pause(hosts []*harness.Host) (mend func() bool) {
	for _, h := range hosts {
		n.requireRunning(h)
		h.Signal(syscall.SIGSTOP)
	}
	return func() bool {
		for _, h := range hosts {
			h.Signal(syscall.SIGCONT)
		}
		return true
	}
}

// part cuts links between the first one or two hosts and others. It counts only
// if the kernel has dropped packets.
func (n *nemesis) part(order []int) (text string, mend func() bool) {
	size := 1 + n.random.IntN(2)
	few, rest := order[:size], order[size:]
	toFew, toRest := 100, 100 // the percentage of packets lost
	switch n.random.IntN(6) {
	case 0:
		toFew = 0
	case 1:
		toRest = 0
	case 2:
		toFew, toRest = 30, 30
	case 3:
		rest = rest[1:] // that host reaches both sides
	}
	machines := func(hosts []int) (list []*netns.Machine) {
		for _, i := range hosts {
			list = append(list, n.network.Machines[i])
		}
		return list
	}
	for _, m := range machines(few) {
		must(n.t, m.Drop(toFew, machines(rest)...))
	}
	for _, m := range machines(rest) {
		must(n.t, m.Drop(toRest, machines(few)...))
	}
	return fmt.Sprintf("%s (loses %d%%) from %s (loses %d%%)", namesOf(few), toFew, namesOf(rest), toRest), func() (dropped bool) {
		for _, m := range machines(slices.Concat(few, rest)) {
			counts, err := m.Counts()
			must(n.t, err)
			must(n.t, m.Drop(0))
			dropped = dropped || counts.Dropped > 0
		}
		return dropped
	}
}

// lengthen puts the long link between all hosts. It counts only if packets took it.
func (n *nemesis) lengthen() (mend func() bool) {
	before := n.network.LinkCounts()
	must(n.t, n.network.SetLink(netns.LongLink))
	return func() bool {
		must(n.t, n.network.SetLink(netns.Link{}))
		return n.network.LinkCounts().Passed > before.Passed
	}
}

func needsNetwork(faults []string) bool {
	return slices.Contains(faults, partition) || slices.Contains(faults, longLink)
}

func namesOf(hosts []int) string {
	var names []string
	for _, i := range hosts {
		names = append(names, hostNames[i])
	}
	return strings.Join(names, ",")
}
