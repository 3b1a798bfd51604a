package sim

import (
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/testing/swarm"
)

const (
	maxHosts = 7
	// pieceBytes makes large items of the workload's larger commands.
	pieceBytes = 128
)

// tuning varies between runs, so that each leans on other parts.
type tuning struct {
	hosts, parents int
	// voters is how many a shard has, or zero if that varies. A host can be lost
	// only if no shard depends on it, which is seldom so when it varies.
	voters  int
	workers int
	// These are as in engine.Config.
	crowdedShards, unloadTicks, shardsAtStart, ticksPerWake int

	maxClients  uint64
	memoryBytes int64
	// catchUpBytes is the log that is kept on disk for replicas that lag.
	catchUpBytes int64
	// faultGap, requestGap and changeGap are mean times between such things.
	faultGap, requestGap, changeGap time.Duration
	// longest bounds how long a fault lasts.
	longest time.Duration
	// raiseAt is when the level is raised, if that is before the calm.
	raiseAt time.Duration
	// delay is the least time that a frame takes. With any, hosts use the bulk lane.
	delay time.Duration
	// rolling keeps one host after another cut off, so that some replica is always behind.
	rolling bool
	// spite is the chance of a strike after each kind of step.
	spite [steps]float64
	// mortality is the chance that a host is lost for good soon after a strike at it.
	mortality float64
	// rivalry is the chance that a change is followed by another, through another host.
	rivalry float64

	faults  swarm.Mix[fault]
	strikes swarm.Mix[strike]
	chores  swarm.Mix[chore]
}

func newTuning(w *world) tuning {
	t := tuning{
		hosts:       pick(w, 3, 3, 3, 4, 5, 5, 6, maxHosts),
		parents:     pick(w, 1, 1, 2, 2, 3, 4),
		voters:      pick(w, 0, 0, 3, 3),
		workers:     1 + w.random.IntN(2),
		maxClients:  pick[uint64](w, 2, 64, 64),
		memoryBytes: pick[int64](w, 4<<10, 4<<10, 32<<10, 1<<20),
		faultGap:    pick(w, 400*time.Millisecond, time.Second, 3*time.Second),
		requestGap:  pick(w, 30*time.Millisecond, 100*time.Millisecond, time.Second),
		changeGap:   pick(w, 150*time.Millisecond, 500*time.Millisecond, 3*time.Second),
		longest:     pick(w, 3*time.Second, 6*time.Second, 12*time.Second),
		raiseAt:     pick(w, 0, w.upTo(stormTime), stormTime),
		delay:       pick(w, 0, 3*time.Millisecond, 20*time.Millisecond),
		rolling:     w.chance(0.1),
		spite: [steps]float64{
			entryAppended:     pick(w, 0, 0, 0.01),
			configAppended:    pick(w, 0, 0.1, 0.4),
			configCommitted:   pick(w, 0, 0, 0.2),
			splitCommitted:    pick(w, 0, 0.8, 0.8),
			splitCarriedOut:   pick(w, 0, 0.8),
			snapshotInstalled: pick(w, 0, 0, 0.2),
		},
		mortality: pick(w, 0, 0, 0.3),
		rivalry:   pick(w, 0, 0.5),
		faults:    swarm.NewMix(w.random, faults()),
		strikes:   swarm.NewMix(w.random, strikes()),
		chores:    swarm.NewMix(w.random, chores()),
	}
	t.catchUpBytes = pick[int64](w, 0, logBytes/2, 1<<20)
	t.crowdedShards, t.unloadTicks, t.shardsAtStart = pick(w, 0, 0, 1), pick(w, 0, 1, 1, 5), pick(w, 0, -1, 1)
	t.ticksPerWake = pick(w, 0, 0, 3, 7)
	// Some states need several settings together, which independent draws seldom give.
	switch w.random.IntN(4) {
	case 0: // Shards move often, with hosts to spare, and leaders freeze.
		t.hosts, t.voters, t.rivalry = pick(w, 5, 6, maxHosts), 3, 0.5
		t.changeGap, t.faultGap, t.requestGap = 300*time.Millisecond, 3*time.Second, max(t.requestGap, 100*time.Millisecond)
		t.spite[configAppended], t.longest = 0.3, 4*time.Second
		t.chores.Favour("change", (*group).askChange)
		t.strikes.Favour("freeze", (*group).freeze)
	case 1: // Shards split while replicas fall behind the log.
		t.hosts, t.parents, t.voters, t.rolling = pick(w, 3, 3, 3, 4), pick(w, 1, 2), 3, true
		t.catchUpBytes = pick[int64](w, 0, 0, t.catchUpBytes)
		t.spite[splitCarriedOut] = pick(w, 0, 0, 0, 0.8)
		t.memoryBytes, t.requestGap, t.faultGap = 4<<10, 30*time.Millisecond, 3*time.Second
		t.spite[splitCommitted], t.changeGap, t.mortality = 0.8, time.Second, pick(w, 0, 0.8)
		t.chores.Favour("split", (*group).askSplit)
		t.strikes.Favour("swap the majority", (*group).swapMajority)
	}
	return t
}

func (t tuning) String() string {
	return fmt.Sprintf("%d hosts, %d first shards, %d voters, %d workers, %d clients, %d bytes of memory and %d of log for catching up; "+
		"a fault every %v for up to %v, a request every %v, a change every %v; rolling %v, spite %v, mortality %v, rivalry %v; the level is raised at %v; frames take %v\nfaults: %v\nstrikes: %v\nchores: %v",
		t.hosts, t.parents, t.voters, t.workers, t.maxClients, t.memoryBytes, t.catchUpBytes,
		t.faultGap, t.longest, t.requestGap, t.changeGap, t.rolling, t.spite, t.mortality, t.rivalry, t.raiseAt, t.delay, t.faults, t.strikes, t.chores)
}
