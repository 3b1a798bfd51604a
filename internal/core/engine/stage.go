package engine

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/replica"
)

// A Stage is one strand of the engine's work.
type Stage struct {
	// Name is "worker", "log", "prepare", "apply", "job", "send" or "read".
	Name string
	// Run does one bounded piece of work, and reports whether there was any.
	// Different stages may run at once.
	Run func() bool
	// Signal is notified when there may be work.
	Signal runq.Signal
	// rest, unless nil, must be called if Run reported work and is not called again.
	rest func()
}

// jobRunners is how many checkpoints, restores and hashes go on at once.
const jobRunners = 4

// Stages returns the engine's stages. Call it once.
func (e *Engine) Stages() []Stage {
	stages := []Stage{{Name: "log", Run: e.log.write, Signal: e.log.signal}, {Name: "prepare", Run: e.log.prepare, Signal: e.log.prepareSignal}}
	for _, w := range e.workers {
		stages = append(stages, Stage{Name: "worker", Run: w.turn, Signal: w.inbox.signal})
	}
	for range e.config.Appliers {
		stages = append(stages, e.poolStage(replica.ApplyPool))
	}
	for range jobRunners {
		stages = append(stages, e.poolStage(replica.JobPool))
	}
	for range e.config.Senders {
		stages = append(stages, e.poolStage(replica.SendPool))
	}
	for range e.config.Readers {
		stages = append(stages, e.poolStage(replica.ReadPool))
	}
	return stages
}

// poolStage returns the work of one of a pool's goroutines.
func (e *Engine) poolStage(pool replica.Pool) Stage {
	s := e.shared
	switch pool {
	case replica.JobPool:
		return jobStage("job", s.Jobs)
	case replica.SendPool:
		return jobStage("send", s.Sends)
	case replica.ReadPool:
		return jobStage("read", s.Reads)
	}
	a := replica.NewApplier(s, int(e.appliers.Add(1)))
	return Stage{Name: "apply", Run: a.Run, Signal: s.Apply.Signal, rest: a.Rest}
}

func jobStage(name string, q *runq.Queue[func()]) Stage {
	return Stage{Name: name, Run: func() bool { return runJob(q) }, Signal: q.Signal}
}

func runJob(q *runq.Queue[func()]) bool {
	job, ok := q.Pop()
	if ok {
		q.Recruit()
		job()
	}
	return ok
}
