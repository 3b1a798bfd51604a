// Package clustersim runs whole hosts, with the real mesh, cluster and store, under
// faults that are drawn from one seed. Time is that of a testing/synctest bubble. The
// seed fixes the schedule of faults, but not the order of goroutines, so a failure
// may take several replays. docs/testing.md lists the faults and the checks.
package clustersim

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/cryptotest"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/internal/testing/txncheck"
)

// A Report is the outcome of one run.
type Report struct {
	// Violation is the first check that failed, or nil.
	Violation error
	// Story is the schedule's settings, then the faults, commands and logs in order.
	Story string
	// Reached counts the rare states that came about.
	Reached map[State]int
}

// Run runs one seed. It replaces the process's source of secure random numbers, from
// which hosts take their identities, so the test must not be parallel.
func Run(t *testing.T, seed uint64) Report {
	cryptotest.SetGlobalRandom(t, seed)
	var w *world
	synctest.Test(t, func(*testing.T) {
		w = newWorld(newSchedule(seed))
		w.run()
	})
	if w.violation == nil {
		// Outside the bubble, because the search has a limit in real time.
		w.violation = w.history.check()
	}
	if err := w.serial.Check(); w.violation == nil && err != nil {
		w.violation = fmt.Errorf("serializability: %w", err)
	}
	return Report{w.violation, w.story.String(), w.reached}
}

// A world is one run. No goroutine waits for time to pass while it holds a mutex,
// because a bubble's clock stands still while another waits for that mutex.
type world struct {
	*schedule
	began   time.Time
	network *network
	history history
	serial  txncheck.History
	layout  *layout
	orders  *orders
	named   *rooms
	backup  backup
	// watching are the watchers, which run into the calm, until endWatching.
	watching    []*watcher
	endWatching context.CancelFunc

	// running ends with the run, which the first violation cuts short. storm ends
	// when the calm begins.
	running, storm   context.Context
	endRun, endStorm context.CancelFunc
	// actors are the clients, operators and faults, and supervisors run the hosts.
	actors, supervisors sync.WaitGroup

	mu        sync.Mutex // guards what follows, and the nodes
	nodes     []*node
	aiming    bool
	passed    map[step]int
	violation error
	story     strings.Builder
	reached   map[State]int
}

func newWorld(s *schedule) *world {
	w := &world{schedule: s, began: time.Now(), network: newNetwork(s), passed: map[step]int{}, reached: map[State]int{}}
	w.layout, w.orders, w.named = newLayout(), newOrders(s), newRooms()
	w.running, w.endRun = context.WithCancel(context.Background())
	w.storm, w.endStorm = context.WithCancel(w.running)
	w.logf("%+v", s.settings)
	return w
}

func (w *world) run() {
	defer w.supervisors.Wait()
	defer w.endRun()
	r := w.source(w.seed)
	for range w.founders {
		w.addNode(r, nil)
	}
	if w.await("founding", w.checkReady) && w.await("filling", func() error { return w.fill(r) }) {
		w.rage()
		w.calm(r)
	}
}

// rage plays the schedule, and returns once all that it began has ended.
func (w *world) rage() {
	start := time.Now()
	w.locked(func() { w.aiming = true })
	for i := range w.clients {
		c := newClient(w, i)
		w.actors.Go(c.run)
		if w.rooms {
			w.actors.Go(newClient(w, w.clients+1+i).visitRooms)
		}
	}
	if w.transactions {
		for i := range transactors {
			w.actors.Go(newClient(w, 20+i).transact)
		}
		w.actors.Go(newClient(w, 30).backUp)
		w.actors.Go(newClient(w, 31).quitTransfers)
	}
	watching, endWatching := context.WithCancel(w.running)
	w.endWatching = endWatching
	for i := range w.watchers {
		wr := &watcher{world: w, r: w.source(uint64(100 + i))}
		w.watching = append(w.watching, wr)
		w.supervisors.Go(func() { wr.run(watching) })
	}
	if w.restore {
		w.actors.Go(w.restoreBackup)
	}
	for _, e := range w.timed {
		if sleep(w.storm, time.Until(start.Add(e.at))) {
			w.checkMaps()
			w.perform(e, nil)
		}
	}
	sleep(w.storm, time.Until(start.Add(stormTime)))
	w.locked(func() { w.aiming = false })
	w.logf("the calm begins")
	w.endStorm()
	w.actors.Wait()
}

// perform begins an event, on a random running host unless one is given.
func (w *world) perform(e event, p *process) {
	r := w.source(e.seed)
	if p == nil {
		p = w.anyProcess(r)
	}
	if p != nil {
		w.logf("%s: %s", p.name, e.Name)
		e.Do(actor{w, r, p})
	}
}

// An actor is one event as it happens: its random source, and the host that it
// strikes or that it goes through.
type actor struct {
	*world
	r *rand.Rand
	p *process
}

// spawn runs the rest of an event in the background, unless the storm is over.
func (w *world) spawn(rest func()) {
	w.locked(func() {
		if w.aiming {
			w.actors.Go(rest)
		}
	})
}

// await fails the run unless check returns nil in time.
func (w *world) await(what string, check func() error) bool {
	deadline := time.Now().Add(patience)
	for pause := 100 * time.Millisecond; sleep(w.running, pause); pause = min(2*pause, 2*time.Second) {
		err := check()
		if err == nil {
			return true
		}
		if time.Now().After(deadline) {
			w.describeReplicas()
			w.failf("%s: after %v, %w", what, patience, err)
		}
	}
	return false
}

func (w *world) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

func (w *world) logf(format string, args ...any) {
	w.locked(func() {
		if w.violation == nil {
			fmt.Fprintf(&w.story, "%8.3f %s\n", time.Since(w.began).Seconds(), fmt.Sprintf(format, args...))
		}
	})
}

func (w *world) failf(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	w.logf("VIOLATION %v", err)
	w.locked(func() {
		if w.violation == nil {
			w.violation = err
		}
	})
	w.endRun()
}

func (w *world) reach(s State) { w.locked(func() { w.reached[s]++ }) }

// processes returns the hosts that are open.
func (w *world) processes() (open []*process) {
	w.locked(func() {
		for _, n := range w.nodes {
			if p := n.process; p != nil && p.open && p.ctx.Err() == nil {
				open = append(open, p)
			}
		}
	})
	return open
}

// anyProcess returns an open host, or nil.
func (w *world) anyProcess(r *rand.Rand) *process {
	if open := w.processes(); len(open) > 0 {
		return swarm.Pick(r, open...)
	}
	return nil
}

// members returns the hosts, up or down, that are neither lost nor expelled.
func (w *world) members() (nodes []*node) {
	w.locked(func() { nodes = slices.DeleteFunc(slices.Clone(w.nodes), func(n *node) bool { return n.gone }) })
	return nodes
}

// sleep reports false if the context ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// upTo returns a time of at most d. Short ones are the likelier.
func upTo(r *rand.Rand, d time.Duration) time.Duration {
	return time.Duration(r.Float64() * r.Float64() * float64(d))
}
