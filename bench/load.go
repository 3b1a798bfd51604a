package main

import (
	"context"
	crand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const hostCount = 3

// A system is three running hosts, each with a replica of every group.
type system interface {
	// client returns a client with room for so many requests in flight.
	client(slots int, reads bool) client
	// applied returns the sum of each host's state machines.
	applied() [hostCount]uint64
	close() error
}

// A client sends requests to the host that leads their group. It belongs to one
// goroutine. Groups are numbered from zero.
type client interface {
	submit(slot, group int, payload []byte) error
	// wait follows a submit that succeeded.
	wait(slot int) error
}

var (
	// errRefused is a system pushing back: the request certainly had no effect.
	errRefused = errors.New("refused")
	// errStale is a read that missed the write which every group starts with.
	errStale = errors.New("a read missed an acknowledged write")
)

// A load is a closed loop of requests to groups chosen at random.
type load struct {
	groups, bytes int
	// Each of the clients keeps a window of requests in flight. One with a
	// window of 1 is a blocking client.
	clients, window int
	reads           bool
}

func blocking(groups, clients int) load {
	return load{groups: groups, bytes: 16, clients: clients, window: 1}
}

func pipelined(groups, bytes int) load {
	return load{groups: groups, bytes: bytes, clients: 8, window: 1024}
}

// noise is what payloads are cut from. It is larger than any compressor's window.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 4<<20)
	_, _ = crand.Read(b) // It never fails.
	return b
})

func payload(size int) []byte {
	b := noise()
	return b[rand.IntN(len(b)-size):][:size:size]
}

// outcomes counts how requests ended.
type outcomes struct {
	succeeded, refused, failed uint64
	// failure is one of the errors that failed counts.
	failure error
}

func (o *outcomes) note(err error) {
	switch {
	case err == nil:
		o.succeeded++
	case errors.Is(err, errRefused):
		o.refused++
	default:
		o.add(outcomes{failed: 1, failure: err})
	}
}

func (o *outcomes) add(p outcomes) {
	o.succeeded += p.succeeded
	o.refused += p.refused
	o.failed += p.failed
	if o.failure == nil || errors.Is(p.failure, errStale) {
		o.failure = p.failure
	}
}

// A generator is a load that is running.
type generator struct {
	load
	began   time.Time
	stopped atomic.Bool
	wg      sync.WaitGroup
	drivers []*driver
}

// A driver is the goroutine of one client.
type driver struct {
	mu sync.Mutex
	outcomes
	latencies []time.Duration
}

func (l load) start(newClient func(slots int, reads bool) client) *generator {
	g := &generator{load: l, began: time.Now()}
	for range l.clients {
		d, c := new(driver), newClient(l.window, l.reads)
		g.drivers = append(g.drivers, d)
		g.wg.Go(func() { g.drive(d, c) })
	}
	return g
}

// timedSlots is how far apart the slots of a window are whose requests are timed,
// since reading the clock for all would cost a tenth of a fast write.
const timedSlots = 16

func (g *generator) drive(d *driver, c client) {
	busy, sent := make([]bool, g.window), make([]time.Duration, g.window)
	inFlight := 0
	for slot := 0; inFlight > 0 || !g.stopped.Load(); slot++ {
		if slot == g.window {
			slot = 0
		}
		timed := slot%timedSlots == 0
		if busy[slot] {
			err := c.wait(slot)
			busy[slot] = false
			inFlight--
			d.mu.Lock()
			if d.note(err); timed && err == nil {
				d.latencies = append(d.latencies, time.Since(g.began)-sent[slot])
			}
			d.mu.Unlock()
		}
		if g.stopped.Load() {
			continue
		}
		if timed {
			sent[slot] = time.Since(g.began)
		}
		if err := c.submit(slot, rand.IntN(g.groups), payload(g.bytes)); err != nil {
			d.mu.Lock()
			d.note(err)
			d.mu.Unlock()
			// Retrying at once would take the processor from the system that is behind.
			time.Sleep(100 * time.Microsecond)
			continue
		}
		busy[slot] = true
		inFlight++
	}
}

// collect returns the outcomes so far, and the latencies since it was last called.
func (g *generator) collect() (o outcomes, latencies []time.Duration) {
	for _, d := range g.drivers {
		d.mu.Lock()
		o.add(d.outcomes)
		latencies = append(latencies, d.latencies...)
		d.latencies = d.latencies[:0]
		d.mu.Unlock()
	}
	return o, latencies
}

// stop lets the requests in flight end, and returns the outcomes of all.
func (g *generator) stop() outcomes {
	g.stopped.Store(true)
	g.wg.Wait()
	o, _ := g.collect()
	return o
}

// A sample is a measurement over one span of time. Only successes count.
type sample struct {
	rate     float64
	p50, p99 time.Duration
	// These are for each success, and cover the whole process, load included.
	allocations float64
	cpu         time.Duration
	refused     uint64
}

// measure samples the load for as long as span takes.
func (g *generator) measure(span func() error) (sample, error) {
	allocated, cpu := allocations(), cpuTime()
	began := time.Now()
	before, _ := g.collect()
	if err := span(); err != nil {
		return sample{}, err
	}
	after, latencies := g.collect()
	elapsed := time.Since(began)
	n := after.succeeded - before.succeeded
	if len(latencies) == 0 {
		return sample{}, errors.Join(fmt.Errorf("too few requests succeeded in %v", elapsed), after.failure)
	}
	s := sample{
		rate:        float64(n) / elapsed.Seconds(),
		cpu:         (cpuTime() - cpu) / time.Duration(n),
		allocations: float64(allocations()-allocated) / float64(n),
		refused:     after.refused - before.refused,
	}
	slices.Sort(latencies)
	s.p50, s.p99 = latencies[len(latencies)/2], latencies[len(latencies)*99/100]
	return s, nil
}

func (g *generator) measureFor(ctx context.Context, d time.Duration) (sample, error) {
	return g.measure(func() error { return pause(ctx, d) })
}

// sampleLoad runs a load for a warm-up and then for d, and returns the sample of
// d with the outcomes of the whole.
func sampleLoad(ctx context.Context, l load, newClient func(int, bool) client, d time.Duration) (sample, outcomes, error) {
	g := l.start(newClient)
	if err := pause(ctx, d/4); err != nil {
		return sample{}, g.stop(), err
	}
	s, err := g.measureFor(ctx, d)
	return s, g.stop(), err
}

// writeAll has each of the groups take one write, with a bounded number in flight.
func writeAll(ctx context.Context, s system, groups int) (o outcomes, err error) {
	const window = 8192
	c := s.client(window, false)
	todo := make([]int, groups)
	for i := range todo {
		todo[i] = i
	}
	err = until(ctx, 10*time.Millisecond, func() error {
		var again []int
		var last error
		for batch := range slices.Chunk(todo, window) {
			errs := make([]error, len(batch))
			for slot, group := range batch {
				errs[slot] = c.submit(slot, group, payload(16))
			}
			for slot, err := range errs {
				if err == nil {
					err = c.wait(slot)
				}
				if o.note(err); err != nil {
					again, last = append(again, batch[slot]), err
				}
			}
		}
		todo = again
		return last
	})
	return o, err
}

// verify waits until every host has applied all the writes that succeeded, and no
// others but those whose outcome is unknown.
func verify(ctx context.Context, s system, o outcomes) error {
	var totals [hostCount]uint64
	mismatch := func() error {
		return fmt.Errorf("%d writes succeeded and %d failed, but the hosts applied %v", o.succeeded, o.failed, totals)
	}
	err := until(ctx, 10*time.Millisecond, func() error {
		totals = s.applied()
		if low := slices.Min(totals[:]); low < o.succeeded || low != slices.Max(totals[:]) {
			return mismatch()
		}
		return nil
	})
	if err == nil && totals[0] > o.succeeded+o.failed {
		return mismatch()
	}
	return err
}

// A contender starts a system whose groups all have leaders.
type contender struct {
	name string
	open func(ctx context.Context, e *env, dir string, groups int) (system, error)
}

// trial starts a system afresh, samples a load on it, and checks its totals.
func (e *env) trial(ctx context.Context, c contender, l load, d time.Duration) (s sample, err error) {
	began := time.Now()
	err = e.fresh(func(dir string) (err error) {
		sys, err := c.open(ctx, e, dir, l.groups)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, sys.close()) }()
		writes, err := writeAll(ctx, sys, l.groups)
		if err != nil {
			return err
		}
		var o outcomes
		if s, o, err = sampleLoad(ctx, l, sys.client, d); err != nil {
			return err
		}
		if errors.Is(o.failure, errStale) {
			return o.failure
		}
		if o.failed > 0 {
			e.progress("  %s: %d requests failed: %v", c.name, o.failed, o.failure)
		}
		if !l.reads {
			writes.add(o)
		}
		return errors.Join(verify(ctx, sys, writes), e.profileMemory())
	})
	if err != nil {
		return s, fmt.Errorf("%s: %w", c.name, err)
	}
	e.progress("  %-15s %9.0f/s  p50 %-9s p99 %-9s CPU %-9v %5.1f allocs  %d refused  (%.1f s)",
		c.name, s.rate, millis(s.p50), millis(s.p99), s.cpu, s.allocations, s.refused, time.Since(began).Seconds())
	return s, nil
}
