package engine

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/core/replica"
)

// Run drives the engine, with a goroutine for each stage, until it stops. Then it
// fails the calls in flight, and waits for the calls into state machines to return.
func (e *Engine) Run(heartbeat time.Duration) {
	var workers, others sync.WaitGroup
	for _, s := range e.Stages() {
		group := &others
		if s.Name == "worker" {
			group = &workers
		}
		group.Go(func() { e.drive(s, func() bool { return false }) })
	}
	var spares [replica.Pools]sparePool
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for e.Err() == nil {
		select {
		case <-ticker.C:
			e.Tick()
			for pool := range replica.Pools {
				spares[pool].grow(e, pool, &others)
			}
		case <-e.Done():
		}
	}
	workers.Wait()
	for _, w := range e.workers {
		w.failCalls()
	}
	others.Wait()
}

// drive runs a stage until the engine stops, or until retire returns true.
func (e *Engine) drive(s Stage, retire func() bool) {
	if s.rest != nil {
		defer s.rest()
	}
	for ctx := e.shared.Context; ctx.Err() == nil; {
		// Go runs a goroutine next after the one that woke it, so a worker
		// would take a turn for each request. Letting whatever else can
		// run go first fills its inbox, and costs nothing on an idle host.
		// Likewise a sync would hold up the frames that were queued with it.
		if s.Name == "worker" || s.Name == "log" {
			runtime.Gosched()
		}
		if retire() {
			s.Signal.Notify() // it may have been woken for work, which another must now take
			return
		}
		if !s.Run() {
			select {
			case <-s.Signal:
			case <-ctx.Done():
			}
		}
	}
}

// A sparePool is the goroutines that stand in for those of one pool which are held
// in state machines, so that hung shards cannot stop the others.
type sparePool struct{ running atomic.Int32 }

func (p *sparePool) grow(e *Engine, pool replica.Pool, group *sync.WaitGroup) {
	wanted := &e.hangs.spares[pool]
	retire := func() bool {
		n := p.running.Load()
		return n > wanted.Load() && p.running.CompareAndSwap(n, n-1)
	}
	for p.running.Load() < wanted.Load() {
		p.running.Add(1)
		group.Go(func() { e.drive(e.poolStage(pool), retire) })
	}
}
