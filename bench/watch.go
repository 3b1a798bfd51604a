package main

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	kvclient "github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

// A watchFunc starts a watch, and calls got with each event's value until ctx ends. With a nil got
// the watch is never read.
type watchFunc func(ctx context.Context, key string, prefix bool, got func(value []byte)) error

func watchOurs(c *kvclient.Client) watchFunc {
	return func(ctx context.Context, key string, prefix bool, got func([]byte)) error {
		w, err := c.Watch(ctx, ops.WatchRequest{Key: []byte(key), Exact: !prefix})
		if err != nil {
			return err
		}
		if context.AfterFunc(ctx, w.Close); got != nil {
			go func() {
				for e, err := range w.Events(ctx) {
					if err == nil { // or else the count of events falls short
						got(e.Value)
					}
				}
			}()
		}
		return nil
	}
}

func watchEtcd(c *etcd.Client) watchFunc {
	return func(ctx context.Context, key string, prefix bool, got func([]byte)) error {
		options := []etcd.OpOption{etcd.WithCreatedNotify()}
		if prefix {
			options = append(options, etcd.WithPrefix())
		}
		responses := c.Watch(ctx, key, options...)
		if first := <-responses; !first.Created || got == nil {
			return errors.Join(ctx.Err(), first.Err())
		}
		go func() {
			for r := range responses {
				for _, e := range r.Events {
					got(e.Kv.Value)
				}
			}
		}()
		return nil
	}
}

// watchAll starts n watches.
func (s *store) watchAll(ctx context.Context, n int, key func(int) string, prefix bool, got func([]byte)) error {
	var g errgroup.Group
	g.SetLimit(256)
	for i := range n {
		g.Go(func() error { return s.watch(ctx, key(i), prefix, got) })
	}
	return g.Wait()
}

// A watchBench compares the watches of stores: ours, and then any peer.
type watchBench struct {
	*env
	stores   []*store
	runs     int
	duration time.Duration
	details  table
	card     *scorecard
}

func watchCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	etcdProgram := flags.String("etcd", "", etcdUsage)
	binary := flags.String("binary", "", binaryUsage)
	baseline := flags.String("baseline", "", "compare writes with no watcher to those of this raft-host `PROGRAM`, which has no watches")
	only := flags.String("only", "idle,writes,latency,fanout,stalled", "run only these `PARTS`")
	watchers := positiveFlag(flags, "watchers", 10000, "`N` watchers of distinct keys; five times as many are idle, and a tenth share a prefix")
	runs := positiveFlag(flags, "runs", 5, "take the median of `N` runs")
	duration := flags.Duration("duration", time.Second, "how long each run measures")
	return func(ctx context.Context, e *env) error {
		program, err := e.daemon(ctx, *binary)
		if err != nil {
			return err
		}
		b := &watchBench{env: e, runs: *runs, duration: *duration, details: table{{"figure", "store", "measured"}}, card: newScorecard()}
		b.stores, err = e.startStores(ctx, program, func(s *store) error { return s.startEtcd(ctx, e, *etcdProgram) })
		defer stopAll(b.stores)
		for _, part := range []struct {
			name string
			run  func(context.Context) error
		}{
			{"idle", func(ctx context.Context) error { return b.idle(ctx, program, 5**watchers) }},
			{"latency", func(ctx context.Context) error { return errors.Join(b.latency(ctx, "key"), b.latency(ctx, "prefix")) }},
			{"fanout", func(ctx context.Context) error { return b.fanOut(ctx, max(*watchers/10, 1)) }},
			{"writes", func(ctx context.Context) error { return b.writes(ctx, program, *baseline, *watchers) }},
			{"stalled", b.stalled},
		} {
			if err == nil && slices.Contains(strings.Split(*only, ","), part.name) {
				e.progress("%s", part.name)
				watching, stop := context.WithCancel(ctx)
				err = part.run(watching)
				stop()
			}
		}
		if err != nil {
			return err
		}
		return b.card.printAfter(e.out, b.details)
	}
}

// usage sums that of the store's processes.
func (s *store) usage() (sum processUsage, err error) {
	for _, p := range s.processes {
		u, failure := usageOf(p.Process.Pid)
		sum.cpu, sum.resident, err = sum.cpu+u.cpu, sum.resident+u.resident, errors.Join(err, failure)
	}
	return sum, err
}

// idle divides the growth of new hosts' resident memory, garbage included, among idle watchers.
func (b *watchBench) idle(ctx context.Context, program string, n int) error {
	s, err := b.another(ctx, "idle", program)
	defer s.stop()
	before, failure := s.usage()
	if err = errors.Join(err, failure); err == nil {
		err = s.watchAll(ctx, n, func(i int) string { return fmt.Sprint("idle-", i) }, false, nil)
	}
	after, failure := s.usage()
	if err := errors.Join(err, failure); err != nil {
		return err
	}
	each := float64(after.resident-before.resident) / float64(n) / (1 << 10)
	b.card.check("memory of an idle watcher", fmt.Sprintf("%.1f KiB", each), "< 8 KiB", each < 8)
	if err := pause(ctx, 2*b.duration); err != nil {
		return err
	}
	list, err := exec.CommandContext(ctx, program, "shard", "list", "--json", "--endpoints", s.api()).Output()
	b.card.zero("watched shards that are awake", uint64(strings.Count(string(list), `"leader"`)-strings.Count(string(list), `"asleep": true`)))
	return err
}

// latency times one write after another, from its acknowledgement to its event. An event that
// comes first counts as no wait.
func (b *watchBench) latency(ctx context.Context, watched string) error {
	type figures struct{ p50, p99, total time.Duration }
	samples, arrivals := make([][]figures, len(b.stores)), make(chan time.Time, 1)
	for _, s := range b.stores {
		if err := s.watch(ctx, watched, watched == "prefix", func([]byte) { arrivals <- time.Now() }); err != nil {
			return err
		}
	}
	for range b.runs {
		for i, s := range b.stores {
			var waits, totals []time.Duration
			for end := time.Now().Add(b.duration); len(waits) == 0 || time.Now().Before(end); {
				key := []byte(watched)
				if watched == "prefix" {
					key = fmt.Append(key, len(waits))
				}
				sent := time.Now()
				if err := s.put(ctx, key, payload(256)); err != nil {
					return err
				}
				acknowledged := time.Now()
				arrived, err := receive(ctx, arrivals)
				if err != nil {
					return fmt.Errorf("%s: %w", s.name, err)
				}
				waits, totals = append(waits, max(arrived.Sub(acknowledged), 0)), append(totals, arrived.Sub(sent))
			}
			var f figures
			f.p50, f.p99 = percentiles(waits)
			_, f.total = percentiles(totals)
			samples[i] = append(samples[i], f)
		}
	}
	var p99 []time.Duration
	for i, s := range b.stores {
		p99 = append(p99, medianOf(samples[i], func(f figures) time.Duration { return f.p99 }))
		b.details.add(watched+": acknowledgement to event, p50 and p99", s.name, millis(medianOf(samples[i], func(f figures) time.Duration { return f.p50 }))+", "+millis(p99[i]))
		b.details.add(watched+": start of the write to event, p99", s.name, millis(medianOf(samples[i], func(f figures) time.Duration { return f.total })))
	}
	if len(p99) > 1 {
		b.card.atMost(watched+": acknowledgement to event, p99, against etcd", p99[0].Seconds()/p99[1].Seconds(), 1)
	}
	return nil
}

func receive(ctx context.Context, arrivals <-chan time.Time) (time.Time, error) {
	select {
	case at := <-arrivals:
		return at, nil
	case <-time.After(patience):
		return time.Time{}, errors.New("an event did not arrive")
	case <-ctx.Done():
		return time.Time{}, ctx.Err()
	}
}

// fanOut times a burst of writes until every watcher of their prefix has had every event.
func (b *watchBench) fanOut(ctx context.Context, watchers int) error {
	writes := max(int(1000*b.duration.Seconds()), 64)
	var sum atomic.Uint64
	for _, s := range b.stores {
		err := s.watchAll(ctx, watchers, func(int) string { return "fan/" }, true, func(value []byte) { sum.Add(binary.BigEndian.Uint64(value)) })
		if err != nil {
			return err
		}
	}
	rates := make([][]float64, len(b.stores))
	for range b.runs {
		for i, s := range b.stores {
			sum.Store(0)
			began := time.Now()
			var g errgroup.Group
			g.SetLimit(64)
			for n := range writes {
				g.Go(func() error {
					return s.put(ctx, fmt.Append(nil, "fan/", n), append(binary.BigEndian.AppendUint64(nil, uint64(n+1)), payload(248)...))
				})
			}
			want := uint64(watchers * writes * (writes + 1) / 2)
			if err := errors.Join(g.Wait(), until(ctx, time.Millisecond, func() error {
				if got := sum.Load(); got != want {
					return fmt.Errorf("the events of %s add up to %d, not %d", s.name, got, want)
				}
				return nil
			})); err != nil {
				return err
			}
			rates[i] = append(rates[i], float64(watchers*writes)/time.Since(began).Seconds())
		}
	}
	var medians []float64
	for i, s := range b.stores {
		medians = append(medians, medianOf(rates[i], func(r float64) float64 { return r }))
		b.details.add(fmt.Sprintf("events to %d watchers of a prefix", watchers), s.name, perSecond(medians[i]))
	}
	if len(medians) > 1 {
		b.card.atLeast("events to the watchers of a prefix, against etcd", medians[0]/medians[1], 2)
	}
	return nil
}

// another starts one more cluster of ours.
func (b *watchBench) another(ctx context.Context, name, program string) (*store, error) {
	e, s := *b.env, &store{name: name}
	e.dir = filepath.Join(e.dir, strings.ReplaceAll(name, " ", "-"))
	if err := os.Mkdir(e.dir, 0o700); err != nil {
		return s, err
	}
	return s, s.startOurs(ctx, &e, program)
}

// rate returns the writes each second to the watched keys, or to others.
func (b *watchBench) rate(ctx context.Context, s *store, keys int, watched bool) (float64, error) {
	l, target := blocking(keys, 512), *s
	if l.bytes = 256; !watched {
		target.put = func(ctx context.Context, key, value []byte) error { key[0] = 'K'; return s.put(ctx, key, value) }
	}
	before, failure := s.usage()
	got, o, err := sampleLoad(ctx, l, func(int, bool) client { return &storeClient{store: &target, ctx: ctx} }, b.duration)
	after, late := s.usage()
	b.progress("%s: %s, and %v of the hosts' CPU for each", s.name, perSecond(got.rate), (after.cpu-before.cpu)/time.Duration(max(o.succeeded, 1)))
	return got.rate, errors.Join(err, o.failure, failure, late)
}

// writes has new clusters take turns, since a shard goes on recording for a while after its watchers.
func (b *watchBench) writes(ctx context.Context, program, baseline string, watchers int) error {
	plain, err := b.another(ctx, "never watched", program)
	defer plain.stop()
	watched, failure := b.another(ctx, "watched", program)
	defer watched.stop()
	var events atomic.Int64
	if err = errors.Join(err, failure); err == nil {
		err = watched.watchAll(ctx, watchers, func(i int) string { return fmt.Sprintf("key-%08d", i) }, false, func([]byte) { events.Add(1) })
	}
	if err == nil {
		err = b.loss(ctx, fmt.Sprintf("writes lost to %d watchers of other keys", watchers), plain, watched, watchers, false, 0.1)
	}
	if err == nil {
		err = b.loss(ctx, "writes lost if each has a watcher", plain, watched, watchers, true, 0.1)
	}
	if err == nil && events.Load() == 0 {
		err = errors.New("the watchers got no event")
	}
	if err != nil || baseline == "" {
		return err
	}
	fresh, err := b.another(ctx, "with watches", program)
	defer fresh.stop()
	old, failure := b.another(ctx, "baseline", baseline)
	defer old.stop()
	if err := errors.Join(err, failure); err != nil {
		return err
	}
	return b.loss(ctx, "writes lost with no watcher", old, fresh, watchers, false, 0.03)
}

// loss is the median of the rounds' own, and the two go first by turns.
func (b *watchBench) loss(ctx context.Context, figure string, without, with *store, keys int, watched bool, limit float64) error {
	var rounds [][2]float64
	for round := range b.runs {
		var rates [2]float64
		for _, i := range []int{round % 2, 1 - round%2} {
			var err error
			if rates[i], err = b.rate(ctx, []*store{without, with}[i], keys, watched); err != nil {
				return err
			}
		}
		rounds = append(rounds, rates)
	}
	for i, s := range []*store{without, with} {
		b.details.add(figure, s.name, perSecond(medianOf(rounds, func(r [2]float64) float64 { return r[i] })))
	}
	loss := medianOf(rounds, func(r [2]float64) float64 { return 1 - r[1]/r[0] })
	b.card.check(figure, percent(loss), "< "+percent(limit), loss < limit)
	return nil
}

// stalled compares writes and memory with and without a watcher of every key that is never read.
// It comes over plain HTTP, so that the host itself meets a client that has stopped.
func (b *watchBench) stalled(ctx context.Context) error {
	s := b.stores[0]
	if err := s.watch(ctx, "nothing", true, nil); err != nil { // so that the shards record in both
		return err
	}
	var rates [2][]float64
	var resident [2]int64
	for i := range rates {
		if i == 1 {
			stall, err := net.Dial("tcp", s.api())
			if err != nil {
				return err
			}
			defer stall.Close()
			if _, err := fmt.Fprintf(stall, "GET /watch HTTP/1.1\r\nHost: %s\r\n\r\n", s.api()); err != nil {
				return err
			}
		}
		for range b.runs {
			rate, err := b.rate(ctx, s, 10000, false)
			used, failure := s.usage()
			if err := errors.Join(err, failure); err != nil {
				return err
			}
			rates[i], resident[i] = append(rates[i], rate), used.resident
		}
	}
	same := func(r float64) float64 { return r }
	b.card.note("writes lost to a watcher that never reads", percent(1-medianOf(rates[1], same)/medianOf(rates[0], same)))
	b.card.note("memory that the hosts gain meanwhile", mebibytes(resident[1]-resident[0]))
	return nil
}

// api returns the address of our first host.
func (s *store) api() string {
	args := s.processes[0].Args
	return args[slices.Index(args, "--api")+1]
}
