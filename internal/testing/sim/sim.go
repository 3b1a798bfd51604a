// Package sim runs whole hosts on one thread, against a simulated clock, network
// and disk, and tries to break them.
//
// The hosts are the production engine, with its replicas, log and snapshots. A
// run is a storm of faults and requests, and then a calm in which every shard
// must recover by itself. The safety rules are checked after every turn of every
// worker. All choices come from the seed, so a run replays exactly.
package sim

import (
	"errors"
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
	// MetLimit is set if the run ended early, with a split's child left on a minority
	// in the way that level 1 is known to allow.
	MetLimit bool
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
	ReplicaUnloaded    State = "a replica unloaded in the storm"
	MachineClosed      State = "a state machine closed while its shard slept"
	LogCollected       State = "a log collected"
	PowerCut           State = "a power cut inside a disk operation"
	SyncFailed         State = "a failed sync"
	WriteRepeated      State = "a write repeated and answered from the table"
	WriteExpired       State = "a write older than the table"
	ShardSplit         State = "a shard split"
	SplitResumed       State = "a split taken up again after a crash"
	OverlapRefused     State = "an overlapping snapshot refused"
	WriteInherited     State = "a write repeated on a split's child"
	VoterLost          State = "a voter lost for good"
	FrozenUnheard      State = "a host frozen before others heard of its step"
	ReplicaIDReused    State = "a replica ID given out twice"
	LevelRaised        State = "the level raised in the storm"
	ShardRemoved       State = "a shard removed"
	LogReadBack        State = "a follower in need of the log on disk"
	PiecesSent         State = "a frame on the bulk lane"
	WriteDone          State = "a write acknowledged"
	ReadDone           State = "a read answered"
)

// States lists them all.
var States = []State{
	CrashWhileJoint, ConfigOverwritten, SnapshotWhileJoint, RemovedLeader, ChangeCancelled, ChangeHeld,
	ReplicaRemoved, SnapshotStreamed, ShardSlept, ReplicaUnloaded, MachineClosed, LogCollected, PowerCut, SyncFailed,
	WriteRepeated, WriteExpired, WriteDone, ReadDone,
	ShardSplit, SplitResumed, OverlapRefused, WriteInherited, VoterLost, FrozenUnheard,
	ReplicaIDReused, LevelRaised, ShardRemoved, LogReadBack, PiecesSent,
}

// A world is one run.
type world struct {
	random  *rand.Rand
	options Options
	report  Report
	err     error

	now    time.Duration
	agenda agenda

	hosts   []*host
	groups  []*group
	network network
	tuning  tuning
	calm    bool
	// raised is set once every host has promised the highest level.
	raised bool
}

// Options are the settings of a run that do not come from its seed. None changes what happens.
type Options struct {
	// Trace is told the story, unless it is nil.
	Trace io.Writer
	// SkipDiskChecks leaves out the checks that data stays on a majority and is
	// destroyed only when its replica is removed. A loss must then show in the calm.
	SkipDiskChecks bool
}

// Run simulates the run of a seed, and returns the first violation.
func Run(seed uint64, options Options) (_ Report, err error) {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), options: options, report: Report{Reached: make(map[State]int)}}
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("at %v: panic: %v\n%s", w.now, p, debug.Stack())
		}
	}()
	w.build()
	w.startUpgrade()
	w.startWorkload()
	w.every(w.tuning.faultGap, w.injectFault)
	if w.tuning.rolling {
		w.rollOutages()
	}
	w.runUntil(stormTime, func() bool { return false })
	w.heal()
	if errors.Is(w.err, errFirstLevelLimit) {
		w.logf("%v", w.err)
		w.report.MetLimit, w.err = true, nil
	}
	return w.report, w.err
}

func (w *world) build() {
	w.tuning = newTuning(w)
	w.logf("%v", w.tuning)
	for i := range w.tuning.hosts {
		w.hosts = append(w.hosts, newHost(w, shard.HostID(i+1)))
	}
	for i := range w.tuning.parents {
		w.groups = append(w.groups, newGroup(w, shard.ID(i+1)))
	}
	for _, parent := range w.groups {
		child := newGroup(w, shard.ID(len(w.groups)+1))
		child.spec.Kind, child.padding, child.committed = parent.spec.Kind, parent.padding, nil
		child.isChild, child.kin, parent.kin = true, parent, child
		w.groups = append(w.groups, child)
	}
	w.network.init(w)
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
		for w.err == nil && w.agenda.due(next) {
			var e event
			w.now, e = w.agenda.take()
			if w.digest(uint64(w.now)); e.process != nil {
				e.process.run(e.run)
			} else {
				e.run()
			}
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

func (w *world) after(d time.Duration, run func()) { w.agenda.add(w.now+d, event{run: run}) }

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
	if w.options.Trace != nil {
		_, _ = fmt.Fprintf(w.options.Trace, "%10.4f %s\n", w.now.Seconds(), fmt.Sprintf(format, args...))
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
