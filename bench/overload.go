package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// The targets that each row of the overload benchmark must meet.
const (
	overloadGoodput    = 0.8
	overloadProbeLimit = time.Second
)

// overloadSteps are the loads of a row, as multiples of its capacity. Those with a factor
// of zero are not paced, and the faster of them is the capacity. There are two because small
// requests need many connections to fill their batches, and large ones need few.
var overloadSteps = []struct{ factor, connections int }{{0, 32}, {0, 512}, {1, 512}, {2, 1024}, {10, 2000}}

// An overload is one run of the benchmark. All of its requests go to one host of three.
type overload struct {
	hosts       store
	api, redis  string
	duration    time.Duration
	memoryBytes int64
}

func overloadCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	only := flags.String("only", "", "run the rows whose names start with one of these `PREFIXES`, such as redis-,api-get")
	duration := flags.Duration("duration", time.Second, "how long each load is measured")
	largeKiB := positiveFlag(flags, "large-kib", 1024, "make large values of `N` KiB")
	memoryMiB := positiveFlag(flags, "memory-mib", 1024, "give each host `N` MiB")
	binary := flags.String("binary", "", binaryUsage)
	return func(ctx context.Context, e *env) error {
		if e.profiled {
			return errNoProfile
		}
		large := payload(*largeKiB << 10)
		rows, err := chooseOverloadRows(overloadRows(large), *only)
		if err != nil {
			return err
		}
		program, err := e.daemon(ctx, *binary)
		if err != nil {
			return err
		}
		o := &overload{duration: *duration, memoryBytes: int64(*memoryMiB) << 20}
		defer o.hosts.stop()
		apis, redis, err := o.hosts.startHosts(ctx, e, program, "--memory-mib", fmt.Sprint(*memoryMiB))
		if err != nil {
			return err
		}
		o.api, o.redis = apis[0], redis[0]
		if err := o.fill(ctx, large); err != nil {
			return err
		}
		results := table{{"row", "load", "clients", "sent", "succeeded", "of peak", "refused", "failed", "slowest probe", "resident", "hosts' CPU", "clients' CPU", ""}}
		for _, row := range rows {
			e.progress("%s", row.name)
			loads, err := o.run(ctx, row)
			if err != nil {
				return errors.Join(fmt.Errorf("%s: %w", row.name, err), results.print(e.out))
			}
			results = append(results, o.judge(e, row.name, loads)...)
		}
		fmt.Fprintf(e.out, "Targets: %s of the peak, no failure, probes under %s, and at most %s resident.\n",
			percent(overloadGoodput), seconds(overloadProbeLimit), mebibytes(o.memoryBytes))
		return results.print(e.out)
	}
}

func chooseOverloadRows(all []overloadRow, only string) (rows []overloadRow, err error) {
	prefixes := strings.Split(only, ",")
	var names []string
	for _, row := range all {
		if names = append(names, row.name); slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(row.name, p) }) {
			rows = append(rows, row)
		}
	}
	for _, prefix := range prefixes {
		if !slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, prefix) }) {
			return nil, fmt.Errorf("no row starts with %q: the rows are %s", prefix, strings.Join(names, ", "))
		}
	}
	return rows, nil
}

// A loadResult is what happened while one load was offered.
type loadResult struct {
	outcomes
	took, slowestProbe, hostsCPU, clientsCPU time.Duration
	resident                                 int64
}

func (r *loadResult) rate(n uint64) float64 { return float64(n) / r.took.Seconds() }

// errorFrom returns the error of a reply's text, or nil if that is empty. It is errRefused
// only if the text says that the request was not executed for want of room.
func errorFrom(text string) error {
	switch {
	case text == "":
		return nil
	case !strings.Contains(text, "outcome unknown") &&
		(strings.Contains(text, "too many requests in flight") || strings.Contains(text, "memory for requests")):
		return errRefused
	}
	return errors.New(text)
}

// A flood is the clients and the probe of one row.
type flood struct {
	ctx     context.Context
	workers sync.WaitGroup
	// pacing is held by the one client that watches the clock.
	pacing sync.Mutex

	mu sync.Mutex
	// sent is the requests that were started since began. Unless rate is zero, it paces them.
	began   time.Time
	rate    float64
	sent    int
	current loadResult
	// probing is when the probe in flight began, or zero.
	probing time.Time
}

// awaitTurn waits until so many more requests may be sent, and counts them.
func (f *flood) awaitTurn(requests int) bool {
	f.pacing.Lock()
	defer f.pacing.Unlock()
	for !f.due(requests) {
		if pause(f.ctx, time.Millisecond) != nil {
			return false
		}
	}
	return f.ctx.Err() == nil
}

func (f *flood) due(requests int) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.rate != 0 && float64(f.sent) > f.rate*time.Since(f.began).Seconds() {
		return false
	}
	f.sent += requests
	return true
}

func (f *flood) record(change func(*loadResult)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change(&f.current)
}

func (f *flood) drive(row overloadRow, send sender, next *atomic.Int64) {
	for f.awaitTurn(row.depth) {
		t := send(int(next.Add(int64(row.depth))))
		f.record(func(r *loadResult) { r.add(t) })
		if t.failed > 0 {
			time.Sleep(10 * time.Millisecond) // its connection may be broken
		}
	}
}

// probe makes small writes, one at a time, to all the shards. None of them may be refused.
func (f *flood) probe(send sender) {
	for n := 0; pause(f.ctx, 20*time.Millisecond) == nil; n++ {
		f.record(func(*loadResult) { f.probing = time.Now() })
		t := send(n)
		f.record(func(r *loadResult) {
			r.slowestProbe, f.probing = max(r.slowestProbe, time.Since(f.probing)), time.Time{}
			if t.succeeded == 0 {
				r.add(outcomes{failed: 1, failure: errors.Join(errors.New("a probe did not succeed"), t.failure)})
			}
		})
	}
}

// offer sets the rate, or with zero lifts it, and measures for a while.
func (o *overload) offer(f *flood, rate float64, d time.Duration) (loadResult, error) {
	f.record(func(r *loadResult) { f.began, f.rate, f.sent, *r = time.Now(), rate, 0, loadResult{} })
	before, errBefore := usageOf(os.Getpid())
	used, err := o.watch(f.ctx, d)
	after, errAfter := usageOf(os.Getpid())
	var result loadResult
	f.record(func(r *loadResult) {
		if result = *r; !f.probing.IsZero() {
			result.slowestProbe = max(result.slowestProbe, time.Since(f.probing))
		}
		result.took, result.resident = time.Since(f.began), used.resident
		result.hostsCPU, result.clientsCPU = used.cpu, after.cpu-before.cpu
	})
	return result, errors.Join(err, errBefore, errAfter)
}

// watch returns the CPU that all the hosts use in a while, and the most memory that one has.
func (o *overload) watch(ctx context.Context, d time.Duration) (used processUsage, err error) {
	var first, last time.Duration
	for i, end := 0, time.Now().Add(d); err == nil && time.Now().Before(end); i++ {
		last = 0
		for _, p := range o.hosts.processes {
			u, err := usageOf(p.Process.Pid)
			if err != nil || u.ended {
				return used, errors.Join(errors.New("a host has ended"), err)
			}
			last, used.resident = last+u.cpu, max(used.resident, u.resident)
		}
		if i == 0 {
			first = last
		}
		err = pause(ctx, 20*time.Millisecond)
	}
	used.cpu = last - first
	return used, err
}

// settle lets the hosts finish the compactions that the last row left, for up to 10 s.
func (o *overload) settle(ctx context.Context) error {
	const period = 200 * time.Millisecond
	for range 50 {
		if used, err := o.watch(ctx, period); err != nil || used.cpu < period/4 {
			return err
		}
	}
	return nil
}

// run finds a row's capacity with clients that send as fast as they are answered, and
// then offers each multiple of it. It returns a result for each of overloadSteps.
func (o *overload) run(ctx context.Context, row overloadRow) (loads []loadResult, err error) {
	if err := o.settle(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	f := &flood{ctx: ctx}
	defer f.workers.Wait()
	defer cancel()
	probe, err := probeRow(row).connect(ctx, o)
	if err != nil {
		return nil, err
	}
	f.workers.Go(func() { f.probe(probe) })
	var next atomic.Int64
	connected, capacity := 0, 0.0
	for _, step := range overloadSteps {
		rate := capacity * float64(step.factor)
		if step.factor != 0 && rate == 0 {
			return nil, errors.Join(errors.New("no request succeeded"), loads[0].failure)
		}
		f.record(func(*loadResult) { f.began, f.rate, f.sent = time.Now(), rate, 0 })
		for ; connected < step.connections; connected++ {
			f.workers.Go(func() {
				if send, err := row.connect(ctx, o); err != nil {
					f.record(func(r *loadResult) { r.note(err) })
				} else {
					f.drive(row, send, &next)
				}
			})
		}
		warmUp, err := o.offer(f, rate, o.duration/4)
		if err != nil {
			return nil, err
		}
		load, err := o.offer(f, rate, o.duration)
		if err != nil {
			return nil, err
		}
		// The warm-up counts for everything but the rates.
		load.add(outcomes{failed: warmUp.failed, failure: warmUp.failure})
		load.slowestProbe, load.resident = max(load.slowestProbe, warmUp.slowestProbe), max(load.resident, warmUp.resident)
		if loads = append(loads, load); step.factor == 0 {
			capacity = max(capacity, load.rate(load.succeeded))
		}
	}
	return loads, nil
}

// judge returns a line for each load.
func (o *overload) judge(e *env, name string, loads []loadResult) (lines table) {
	peak := 0.0
	for i := range loads {
		if peak = max(peak, loads[i].rate(loads[i].succeeded)); loads[i].failure != nil {
			e.progress("%s: %v", name, loads[i].failure)
		}
	}
	for i, step := range overloadSteps {
		r := &loads[i]
		share := r.rate(r.succeeded) / peak
		load, met := "unpaced", r.failed == 0 && r.slowestProbe < overloadProbeLimit && r.resident <= o.memoryBytes
		if step.factor != 0 {
			load, met = fmt.Sprint(step.factor, "x"), met && share >= overloadGoodput
		}
		lines.add(name, load, fmt.Sprint(step.connections), fmt.Sprintf("%.0f/s", r.rate(r.succeeded+r.refused+r.failed)),
			fmt.Sprintf("%.0f/s", r.rate(r.succeeded)), percent(share), fmt.Sprint(r.refused), fmt.Sprint(r.failed),
			millis(r.slowestProbe), mebibytes(r.resident), percent(r.hostsCPU.Seconds()/r.took.Seconds()),
			percent(r.clientsCPU.Seconds()/r.took.Seconds()), verdict(met))
	}
	return lines
}
