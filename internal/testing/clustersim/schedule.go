package clustersim

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/testing/swarm"
)

const (
	stormTime = 12 * time.Second
	// patience bounds the founding and the calm. It is less than the five minutes
	// after which the controller looks at the cluster unprompted.
	patience = 2 * time.Minute
	maxHosts = 7
	// aimedPassages is how many of the first passages of a step may be struck.
	aimedPassages = 8
)

// settings vary between runs, so that each leans on other parts.
type settings struct {
	seed                                   uint64
	founders, shards, replicas, zones      int
	clients, valueBytes, ballastBytes      int
	watchers                               int
	maxMoves                               int
	logBytes, splitBytes, memTableBytes    int64
	latency, requestGap, longest, replaced time.Duration
	// level is the highest that the first hosts support.
	level uint32
	// mortal allows one host to be lost for good. No shard is then given fewer than
	// three voters, by a repair or otherwise, so each keeps a majority.
	mortal bool
	// restore has the ballast loaded from a backup during the storm.
	restore bool
	// rooms has shards created, used and deleted by name.
	rooms bool
	// transactions has clients run the workload of package txncheck, and take backups.
	transactions bool
	// linger prolongs the calm until expired keys must have left the disks.
	linger bool
	// foundingCut, unless zero, is the disk write at which the first host loses power.
	foundingCut int
}

// An action is a fault or an operator's command. It must not block.
type action func(actor)

type choice = swarm.Choice[action]

// An event is an action with a random source of its own, so that what it draws does
// not depend on the order of goroutines.
type event struct {
	choice
	at   time.Duration
	seed uint64
}

// A passage is the nth time in the storm that any host passes a step.
type passage struct {
	step step
	nth  int
}

// A schedule is all that the seed decides.
type schedule struct {
	settings
	timed []event
	aimed map[passage]event
}

func (s *settings) source(stream uint64) *rand.Rand { return rand.New(rand.NewPCG(s.seed, stream)) }

func newSchedule(seed uint64) *schedule {
	s := &schedule{settings: settings{seed: seed}, aimed: map[passage]event{}}
	r := s.source(0)
	s.draw(r)
	faults, commands, strikes := swarm.NewMix(r, s.faults()), swarm.NewMix(r, s.commands()), swarm.NewMix(r, s.strikes())
	faultGap := swarm.Pick(r, time.Second, 3*time.Second, 8*time.Second)
	commandGap := swarm.Pick(r, 500*time.Millisecond, time.Second, 2*time.Second)
	var spite []step

	// Some states need several settings together, which independent draws seldom give.
	switch r.IntN(6) {
	case 0: // Splits are left half done, and hosts miss their ends.
		commands.Favour("split", actor.split)
		strikes.Favour("isolate", actor.isolate)
		commandGap, spite = 400*time.Millisecond, splitSteps
	case 1: // Shards split and move while replicas fall behind.
		commands.Favour("move", actor.move)
		commands.Favour("split", actor.split)
		s.founders, commandGap, spite = 4, 500*time.Millisecond, slices.Concat(splitSteps, restoreSteps)
	case 2:
		commands.Favour("drain", actor.drain)
		s.founders, spite = s.replicas+2, drainSteps
	case 3:
		commands.Favour("repair", actor.repair)
		s.replicas, s.mortal, spite = 3, false, slices.Concat(repairSteps, restoreSteps)
		faults, strikes = swarm.NewMix(r, s.faults()), swarm.NewMix(r, s.strikes())
	case 4: // Hosts die while they create and delete, and others miss that.
		if s.rooms {
			commands.Favour("race to create", actor.raceToCreate)
			commands.Favour("delete a room", actor.deleteRoom)
			commandGap, spite = 500*time.Millisecond, nameSteps
		}
	case 5: // Transactions are left in doubt while their shards split and move.
		if s.transactions {
			commands.Favour("move", actor.move)
			commands.Favour("split", actor.split)
			s.level, s.shards, commandGap, spite = 2, 3, 500*time.Millisecond, commitSteps
		}
	}
	s.addTimed(r, faults, faultGap)
	s.addTimed(r, commands, commandGap)
	slices.SortStableFunc(s.timed, func(a, b event) int { return int(a.at - b.at) })
	for _, step := range steps {
		chance := swarm.Pick(r, 0, 0, 0, 0, 0, 0.2)
		if slices.Contains(spite, step) {
			chance = swarm.Pick(r, 0, 0.1, 0.3)
		}
		for nth := range aimedPassages {
			if r.Float64() < chance {
				s.aimed[passage{step, nth}] = event{choice: strikes.Draw(r), seed: r.Uint64()}
			}
		}
	}
	return s
}

func (s *settings) draw(r *rand.Rand) {
	s.founders, s.shards = swarm.Pick(r, 3, 3, 4, 4, 5), swarm.Pick(r, 1, 1, 2, 3)
	s.replicas, s.zones = swarm.Pick(r, 1, 2, 3, 3, 3, 3, 3, 3), swarm.Pick(r, 0, 0, 2, 3)
	s.clients, s.requestGap = swarm.Pick(r, 2, 3), swarm.Pick(r, 150*time.Millisecond, 400*time.Millisecond)
	s.valueBytes = swarm.Pick(r, 0, 0, 2<<10, 20<<10)
	// A snapshot of over 64 KiB has a stream and a file, and one of over 512 KiB is restored in several batches.
	s.ballastBytes = swarm.Pick(r, 0, 0, 0, 0, 0, 0, 4<<10, 4<<10, 4<<10, 4<<10, 4<<10, 4<<10, 150<<10, 150<<10, 150<<10, 600<<10)
	s.maxMoves = swarm.Pick(r, 1, 8)
	s.logBytes, s.memTableBytes = swarm.Pick[int64](r, 64<<10, 64<<10, 256<<10), swarm.Pick[int64](r, 32<<10, 128<<10)
	s.splitBytes = swarm.Pick(r, -1, -1, int64(max(s.ballastBytes/2, 40<<10)))
	s.latency = swarm.Pick(r, 200*time.Microsecond, 2*time.Millisecond, 10*time.Millisecond)
	s.longest = swarm.Pick(r, 3*time.Second, 8*time.Second, 16*time.Second)
	s.replaced = swarm.Pick(r, -1, -1, 2*time.Second)
	s.level = swarm.Pick[uint32](r, 1, 2, 2)
	// At level 1 a split's child can be lost with one host: see docs/deletion.md.
	s.mortal = r.IntN(2) == 0 && s.level == 2 && s.replicas == 3
	s.restore, s.linger = r.IntN(2) == 0 && s.ballastBytes > 0, r.IntN(10) == 0
	s.foundingCut = swarm.Pick(r, 0, 0, 0, 1+r.IntN(100))
	s.rooms, s.watchers = r.IntN(2) == 0, int(s.seed%3)
	s.transactions = s.seed%2 == 0
}

func (s *schedule) addTimed(r *rand.Rand, mix swarm.Mix[action], meanGap time.Duration) {
	gap := func() time.Duration { return time.Duration(r.ExpFloat64() * float64(meanGap)) }
	for at := gap(); at < stormTime; at += gap() {
		s.timed = append(s.timed, event{mix.Draw(r), at, r.Uint64()})
	}
}
