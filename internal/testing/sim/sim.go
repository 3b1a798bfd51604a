// Package sim runs whole hosts on one thread, against a simulated clock, network
// and disk, and tries to break them.
//
// The hosts are the production engine, with its replicas, log and snapshots. A
// run is a storm of faults and requests, and then a calm in which every shard
// must recover by itself. The safety rules are checked after every turn of every
// worker. All choices come from the seed, so a run replays exactly.
package sim

import (
	"container/heap"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime/debug"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const (
	heartbeat = 100 * time.Millisecond
	stormTime = 20 * time.Second
	// calmTime is how long each step of the recovery may take.
	calmTime = 60 * time.Second
)

// A Report says what a run came across.
type Report struct {
	// Reached counts how often each state of interest came about.
	Reached map[State]int
	// Digest covers the time of every event and the bytes of every frame.
	Digest uint64
}

// A State is something that the faults and the workload are meant to bring about.
type State string

// The states that runs count.
const (
	CrashWhileJoint    State = "a crash while joint"
	ConfigOverwritten  State = "a configuration overwritten"
	SnapshotWhileJoint State = "a snapshot taken while joint"
	RemovedLeader      State = "a removed leader"
	ChangeCancelled    State = "a change cancelled"
	ChangeHeld         State = "a change held joint"
	ReplicaRemoved     State = "a replica deleted"
	SnapshotStreamed   State = "a snapshot streamed"
	ShardSlept         State = "a shard asleep in the storm"
	LogCollected       State = "a log collected"
	PowerCut           State = "a power cut inside a disk operation"
	SyncFailed         State = "a failed sync"
	WriteRepeated      State = "a write repeated and answered from the table"
	WriteExpired       State = "a write older than the table"
	ShardSplit         State = "a shard split"
	SplitResumed       State = "a split taken up again after a crash"
	OverlapRefused     State = "an overlapping snapshot refused"
	WriteInherited     State = "a write repeated on a split's child"
	WriteDone          State = "a write acknowledged"
	ReadDone           State = "a read answered"
)

// States lists them all.
var States = []State{
	CrashWhileJoint, ConfigOverwritten, SnapshotWhileJoint, RemovedLeader, ChangeCancelled, ChangeHeld,
	ReplicaRemoved, SnapshotStreamed, ShardSlept, LogCollected, PowerCut, SyncFailed,
	WriteRepeated, WriteExpired, WriteDone, ReadDone,
	ShardSplit, SplitResumed, OverlapRefused, WriteInherited,
}

// A world is one run.
type world struct {
	random *rand.Rand
	trace  io.Writer
	report Report
	err    error

	now    time.Duration
	agenda agenda
	serial uint64

	hosts   []*host
	groups  []*group
	network network
	tuning  tuning
	calm    bool
}

// tuning varies between runs, so that each leans on other parts.
type tuning struct {
	workers     int
	maxClients  uint64
	memoryBytes int64
	// faultGap, requestGap and changeGap are mean times between such things.
	faultGap, requestGap, changeGap time.Duration
	// spite is the chance of a fault aimed at a leader that has just appended a configuration.
	spite float64
}

// Run simulates the run of a seed, and returns the first violation. It tells the
// story to trace, unless that is nil.
func Run(seed uint64, trace io.Writer) (_ Report, err error) {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), trace: trace, report: Report{Reached: make(map[State]int)}}
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("at %v: panic: %v\n%s", w.now, p, debug.Stack())
		}
	}()
	w.build()
	w.startWorkload()
	w.every(w.tuning.faultGap, w.injectFault)
	w.runUntil(stormTime, func() bool { return false })
	w.heal()
	return w.report, w.err
}

func (w *world) build() {
	w.tuning = tuning{
		workers:     1 + w.random.IntN(2),
		maxClients:  pick[uint64](w, 2, 64, 64),
		memoryBytes: pick[int64](w, 4<<10, 32<<10, 1<<20),
		faultGap:    pick(w, 400*time.Millisecond, time.Second, 3*time.Second),
		requestGap:  pick(w, 30*time.Millisecond, 100*time.Millisecond, time.Second),
		changeGap:   pick(w, 150*time.Millisecond, 500*time.Millisecond, 3*time.Second),
		spite:       pick(w, 0, 0.1, 0.4),
	}
	for i := range 3 + w.random.IntN(3) {
		w.hosts = append(w.hosts, newHost(w, shard.HostID(i+1)))
	}
	for i := range 2 + w.random.IntN(3) {
		w.groups = append(w.groups, newGroup(w, shard.ID(i+1)))
	}
	for _, parent := range w.groups {
		child := newGroup(w, shard.ID(len(w.groups)+1))
		child.spec.Kind, child.padding, child.committed = parent.spec.Kind, parent.padding, nil
		child.isChild, child.kin, parent.kin = true, parent, child
		w.groups = append(w.groups, child)
	}
	w.network.init(w)
	w.logf("%d hosts, %d shards, %+v", len(w.hosts), len(w.groups), w.tuning)
	for _, h := range w.hosts {
		w.after(w.upTo(heartbeat), h.start)
	}
}

func (w *world) host(id shard.HostID) *host { return w.hosts[id-1] }

func (w *world) group(id shard.ID) *group { return w.groups[id-1] }

// runUntil runs events until done, a violation, or the end of the time allowed.
// It looks at done once every heartbeat, and reports whether it came true.
func (w *world) runUntil(allowed time.Duration, done func() bool) bool {
	for end := w.now + allowed; w.err == nil && w.now < end; {
		next := w.now + heartbeat
		for w.err == nil && len(w.agenda) > 0 && w.agenda[0].at <= next {
			e, _ := heap.Pop(&w.agenda).(*event)
			w.now = e.at
			w.digest(uint64(e.at))
			e.run()
		}
		if w.err == nil {
			w.now = next
			if done() {
				return true
			}
		}
	}
	return false
}

func (w *world) after(d time.Duration, run func()) {
	w.serial++
	heap.Push(&w.agenda, &event{w.now + d, w.serial, run})
}

// every runs fn at random times with a mean gap, until the calm.
func (w *world) every(gap time.Duration, fn func()) {
	w.after(w.upTo(2*gap), func() {
		if !w.calm {
			fn()
			w.every(gap, fn)
		}
	})
}

func (w *world) digest(v uint64) { w.report.Digest = (w.report.Digest ^ v) * 0x100000001b3 }

func (w *world) reach(s State) { w.report.Reached[s]++ }

func (w *world) failf(format string, args ...any) {
	if w.err == nil {
		w.err = fmt.Errorf("at %v: %s", w.now, fmt.Sprintf(format, args...))
	}
}

func (w *world) logf(format string, args ...any) {
	if w.trace != nil {
		_, _ = fmt.Fprintf(w.trace, "%10.4f %s\n", w.now.Seconds(), fmt.Sprintf(format, args...))
	}
}

func (w *world) chance(p float64) bool { return w.random.Float64() < p }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.random.Int64N(int64(d))) }

func pick[T any](w *world, choices ...T) T { return choices[w.random.IntN(len(choices))] }

// someHosts returns n different hosts.
func (w *world) someHosts(n int) []shard.HostID {
	var ids []shard.HostID
	for _, i := range w.random.Perm(len(w.hosts))[:n] {
		ids = append(ids, w.hosts[i].id)
	}
	return ids
}

type event struct {
	at     time.Duration
	serial uint64
	run    func()
}

// agenda is a heap of events, by time and then in the order they were made.
type agenda []*event

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].serial < a[j].serial
}

func (a *agenda) Push(x any) {
	e, _ := x.(*event)
	*a = append(*a, e)
}

func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}
