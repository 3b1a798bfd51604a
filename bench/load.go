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
	// applied returns the sum of the state machines of each host in this process.
	applied() []uint64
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

func (g *generator) outcomes() (o outcomes) {
	for _, d := range g.drivers {
		d.mu.Lock()
		o.add(d.outcomes)
		d.mu.Unlock()
	}
	return o
}

// takeLatencies returns those since it was last called.
func (g *generator) takeLatencies() (latencies []time.Duration) {
	for _, d := range g.drivers {
		d.mu.Lock()
		latencies = append(latencies, d.latencies...)
		d.latencies = d.latencies[:0]
		d.mu.Unlock()
	}
	return latencies
}

// stop lets the requests in flight end, and returns the outcomes of all.
func (g *generator) stop() outcomes {
	g.stopped.Store(true)
	g.wg.Wait()
	return g.outcomes()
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
	g.takeLatencies()
	before, began := g.outcomes(), time.Now()
	if err := span(); err != nil {
		return sample{}, err
	}
	after, elapsed := g.outcomes(), time.Since(began)
	latencies := g.takeLatencies()
	n := after.succeeded - before.succeeded
	if n == 0 || len(latencies) == 0 {
		return sample{}, errors.Join(fmt.Errorf("too few requests succeeded in %v", elapsed), after.failure)
	}
	s := sample{
		rate:        float64(n) / elapsed.Seconds(),
		cpu:         (cpuTime() - cpu) / time.Duration(n),
		allocations: float64(allocations()-allocated) / float64(n),
		refused:     after.refused - before.refused,
	}
	s.p50, s.p99 = percentiles(latencies)
	return s, nil
}

func percentiles(latencies []time.Duration) (p50, p99 time.Duration) {
	slices.Sort(latencies)
	return latencies[len(latencies)/2], latencies[len(latencies)*99/100]
}

// lasting returns a span of d, or longer if it takes longer for so many times the
// requests in flight to succeed. A slow system answers in waves, and a span that
// held only one or two would misjudge it.
func (g *generator) lasting(ctx context.Context, d time.Duration, waves int) func() error {
	return func() error {
		goal := g.outcomes().succeeded + uint64(waves*g.clients*g.window)
		if err := pause(ctx, d); err != nil {
			return err
		}
		return until(ctx, 20*time.Millisecond, func() error {
			if o := g.outcomes(); o.succeeded < goal {
				return errors.Join(fmt.Errorf("only %d requests succeeded, and %d were refused", o.succeeded, o.refused), o.failure)
			}
			return nil
		})
	}
}

// sampleLoad runs a load for a warm-up and then for d, and returns the sample of
// d with the outcomes of the whole.
func sampleLoad(ctx context.Context, l load, newClient func(int, bool) client, d time.Duration) (sample, outcomes, error) {
	g := l.start(newClient)
	if err := g.lasting(ctx, d/4, 1)(); err != nil {
		return sample{}, g.stop(), err
	}
	s, err := g.measure(g.lasting(ctx, d, 5))
	return s, g.stop(), err
}
