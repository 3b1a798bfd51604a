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
}

// jobRunners is how many checkpoints, restores and hashes go on at once.
const jobRunners = 4

// Stages returns the engine's stages. Call it once.
func (e *Engine) Stages() []Stage {
	stages := []Stage{{"log", e.log.write, e.log.signal}, {"prepare", e.log.prepare, e.log.prepareSignal}}
	for _, w := range e.workers {
		stages = append(stages, Stage{"worker", w.turn, w.inbox.signal})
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
		return Stage{"job", func() bool { return runJob(s.Jobs) }, s.Jobs.Signal}
	case replica.SendPool:
		return Stage{"send", func() bool { return runJob(s.Sends) }, s.Sends.Signal}
	case replica.ReadPool:
		return Stage{"read", func() bool { return runJob(s.Reads) }, s.Reads.Signal}
	}
	var scratch replica.Scratch
	return Stage{"apply", func() bool {
		m, ok := s.Apply.Pop()
		if ok {
			m.Run(&scratch)
		}
		return ok
	}, s.Apply.Signal}
}

func runJob(q *runq.Queue[func()]) bool {
	job, ok := q.Pop()
	if ok {
		q.Recruit()
		job()
	}
	return ok
}
