package engine

import (
	"runtime"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/replica"
)

// A Stage is one strand of the engine's work.
type Stage struct {
	// Name is "worker", "log", "prepare", "apply", "job" or "send".
	Name string
	// Run does one bounded piece of work, and reports whether there was any.
	// Different stages may run at once.
	Run func() bool
	// Bell rings when there may be work.
	Bell runq.Bell
}

// jobRunners is how many checkpoints, restores and hashes go on at once.
const jobRunners = 4

// Stages returns the engine's stages. Call it once.
func (e *Engine) Stages() []Stage {
	s := e.shared
	stages := []Stage{{"log", e.log.write, e.log.bell}, {"prepare", e.log.prepare, e.log.prepareBell}}
	for _, w := range e.workers {
		stages = append(stages, Stage{"worker", w.turn, w.inbox.bell})
	}
	for range e.config.Appliers {
		var scratch replica.Scratch
		stages = append(stages, Stage{"apply", func() bool {
			m, ok := s.Apply.Pop()
			if ok {
				m.Run(&scratch)
			}
			return ok
		}, s.Apply.Bell})
	}
	for range jobRunners {
		stages = append(stages, Stage{"job", func() bool { return runJob(s.Jobs) }, s.Jobs.Bell})
	}
	for range e.config.Senders {
		stages = append(stages, Stage{"send", func() bool { return runJob(s.Sends) }, s.Sends.Bell})
	}
	return stages
}

func runJob(q *runq.Queue[func()]) bool {
	job, ok := q.Pop()
	if ok {
		q.Recruit()
		job()
	}
	return ok
}

// Run drives the engine, with a goroutine for each stage, until it stops.
func (e *Engine) Run(heartbeat time.Duration) {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx := e.shared.Context
	for _, s := range e.Stages() {
		wg.Go(func() {
			for ctx.Err() == nil {
				// Go runs a goroutine next after the one that woke it, so a worker
				// would take a turn for each request. Letting whatever else can
				// run go first fills its inbox, and costs nothing on an idle host.
				// Likewise a sync would hold up the frames that were queued with it.
				if s.Name == "worker" || s.Name == "log" {
					runtime.Gosched()
				}
				if !s.Run() {
					select {
					case <-s.Bell:
					case <-ctx.Done():
					}
				}
			}
		})
	}
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			e.Tick()
		case <-ctx.Done():
			return
		}
	}
}
