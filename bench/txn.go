package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	kvclient "github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

const (
	// storeShards is how many shards a store has by default.
	storeShards = 16
	hotAccounts = 10
	hotClients  = 64
)

// A transferFunc moves one unit of money.
type transferFunc func(ctx context.Context, from, to []byte) error

func txnCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	etcdProgram := flags.String("etcd", "", etcdUsage)
	binary := flags.String("binary", "", binaryUsage)
	clients := positiveFlag(flags, "clients", 512, "`N` blocking clients")
	accounts := positiveFlag(flags, "accounts", 100_000, "`N` accounts, chosen at random")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs")
	duration := flags.Duration("duration", 2*time.Second, "how long each run measures")
	only := flags.String("only", "latency,rate,contention,etcd", "run only these `PARTS`")
	baseline := flags.String("baseline", "", "also compare single writes to those of this raft-host `PROGRAM`, which has no transactions")
	return func(ctx context.Context, e *env) error {
		parts := strings.Split(*only, ",")
		e.oursOnly = e.oursOnly || !slices.Contains(parts, "etcd")
		if *accounts < 10*storeShards {
			return fmt.Errorf("give at least %d accounts", 10*storeShards)
		}
		stores, err := e.startStores(ctx, *binary, func(s *store) error { return s.startEtcd(ctx, e, *etcdProgram) })
		defer stopAll(stores)
		if err != nil {
			return err
		}
		b := &bank{env: e, ctx: ctx, kv: stores[0].kv, accounts: make([][]byte, *accounts), runs: *runs, duration: *duration}
		for i := range b.accounts {
			b.accounts[i] = fmt.Appendf(nil, "account-%08d", i)
		}
		b.table, b.card = table{{"load", "request", "rate", "p50", "p99"}}, newScorecard()
		for _, part := range []struct {
			wanted bool
			run    func() error
		}{
			{*baseline != "", func() error { return b.againstBaseline(stores[0], *baseline, *clients) }},
			{slices.Contains(parts, "latency"), b.latency},
			{slices.Contains(parts, "rate"), func() error { return b.rate(*clients) }},
			{slices.Contains(parts, "contention"), b.contend},
			{len(stores) > 1, func() error { return b.againstEtcd(stores[1], *clients) }},
		} {
			if part.wanted {
				if err := part.run(); err != nil {
					return err
				}
			}
		}
		if sum, err := b.total(b.accounts); err != nil || sum != 0 {
			return errors.Join(err, fmt.Errorf("the accounts come to %d", sum))
		}
		return b.card.printAfter(e.out, b.table)
	}
}

// A bank is accounts that always come to zero.
type bank struct {
	*env
	ctx      context.Context
	kv       *kvclient.Client
	accounts [][]byte
	runs     int
	duration time.Duration
	table    table
	card     *scorecard
}

// A pairClient blocks in submit, and chooses two accounts of different shards.
type pairClient struct {
	*bank
	transfer transferFunc
}

func (c pairClient) submit(int, int, []byte) error {
	for {
		from, to := c.accounts[rand.IntN(len(c.accounts))], c.accounts[rand.IntN(len(c.accounts))]
		if ops.Slot(from)*storeShards/ops.Slots != ops.Slot(to)*storeShards/ops.Slots {
			return c.transfer(c.ctx, from, to)
		}
	}
}

func (pairClient) wait(int) error { return nil }

// compare runs some kinds of request in turn.
func (b *bank) compare(name string, clients int, names []string, transfers ...transferFunc) ([]sample, error) {
	var rows []*store
	for _, name := range names {
		rows = append(rows, &store{name: name})
	}
	medians, err := b.takeTurns(b.ctx, name, rows, blocking(1, clients), b.runs, b.duration, func(i int) client { return pairClient{b, transfers[i]} })
	b.table.addStores(name, rows, medians)
	return medians, err
}

// increments is a transfer in one request, which does not look at the balance first.
func (b *bank) increments(ctx context.Context, from, to []byte) error {
	_, err := b.kv.Do(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Increment, Key: from, N: -1}, {Kind: ops.Increment, Key: to, N: 1}}})
	return err
}

func plus(value []byte, n int) []byte {
	old, _ := strconv.Atoi(string(value)) // an absent account is zero
	return strconv.AppendInt(nil, int64(old+n), 10)
}

// update reads both balances, and writes them unless they have changed.
func (b *bank) update(ctx context.Context, from, to []byte) error {
	_, err := b.kv.Update(ctx, [][]byte{from, to}, func(e []ops.Entry) ([]ops.Op, error) {
		return []ops.Op{{Kind: ops.Put, Key: from, Value: plus(e[0].Value, -1)}, {Kind: ops.Put, Key: to, Value: plus(e[1].Value, 1)}}, nil
	})
	return err
}

// updateEtcd does as update does, in two requests. etcd has no increment.
func updateEtcd(c *etcd.Client) transferFunc {
	return func(ctx context.Context, from, to []byte) error {
		keys := []string{string(from), string(to)}
		for {
			read, err := c.Txn(ctx).Then(etcd.OpGet(keys[0]), etcd.OpGet(keys[1])).Commit()
			if err != nil {
				return err
			}
			var unchanged []etcd.Cmp
			var puts []etcd.Op
			for i, key := range keys {
				var revision int64
				var value []byte
				if found := read.Responses[i].GetResponseRange().Kvs; len(found) > 0 {
					revision, value = found[0].ModRevision, found[0].Value
				}
				unchanged, puts = append(unchanged, etcd.Compare(etcd.ModRevision(key), "=", revision)), append(puts, etcd.OpPut(key, string(plus(value, 2*i-1))))
			}
			if written, err := c.Txn(ctx).If(unchanged...).Then(puts...).Commit(); err != nil || written.Succeeded {
				return err
			}
		}
	}
}

// writeNames has two writes of one key, and then the same on two shards.
var writeNames = []string{"one put", "one increment", "two puts", "two increments"}

func (b *bank) writes() []transferFunc {
	other := func(key []byte) []byte { return fmt.Appendf(nil, "{%s}", key) } // in the same slot
	return []transferFunc{
		func(ctx context.Context, key, _ []byte) error { _, err := b.kv.Put(ctx, other(key), key); return err },
		func(ctx context.Context, key, _ []byte) error { _, err := b.kv.Increment(ctx, key, 0); return err },
		func(ctx context.Context, from, to []byte) error {
			_, err := b.kv.Do(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Put, Key: other(from), Value: from}, {Kind: ops.Put, Key: other(to), Value: to}}})
			return err
		},
		b.increments,
	}
}

func (b *bank) latency() error {
	m, err := b.compare("1 client", 1, writeNames, b.writes()...)
	for i := 0; i < 2 && err == nil; i++ {
		b.card.atMost(writeNames[2+i]+": latency, against "+writeNames[i], m[2+i].p50.Seconds()/m[i].p50.Seconds(), 1.5)
	}
	return err
}

func (b *bank) rate(clients int) error {
	m, err := b.compare(fmt.Sprint(clients, " clients"), clients, writeNames, b.writes()...)
	for i := 0; i < 2 && err == nil; i++ {
		b.card.atLeast(writeNames[2+i]+": rate, against "+writeNames[i], m[2+i].rate/m[i].rate, 0.33)
	}
	return err
}

// againstBaseline takes the median of the rounds' own losses. The two go first by turns.
func (b *bank) againstBaseline(ours *store, program string, clients int) error {
	e, old := *b.env, &store{name: "baseline"}
	e.dir = filepath.Join(e.dir, old.name)
	defer old.stop()
	if err := os.Mkdir(e.dir, 0o700); err != nil {
		return err
	}
	if err := old.startOurs(b.ctx, &e, program); err != nil {
		return err
	}
	l, stores := blocking(len(b.accounts), clients), []*store{old, ours}
	var rates, costs [][2]float64
	for round := range b.runs {
		var rate, cost [2]float64
		for _, i := range []int{round % 2, 1 - round%2} {
			before, early := stores[i].usage()
			got, o, err := sampleLoad(b.ctx, l, func(int, bool) client { return &storeClient{store: stores[i], ctx: b.ctx} }, b.duration)
			after, late := stores[i].usage()
			if err := errors.Join(err, o.failure, early, late); err != nil {
				return err
			}
			rate[i], cost[i] = got.rate, float64(after.cpu-before.cpu)/float64(max(o.succeeded, 1))
			b.progress("single writes, %s: %s, and %v of the hosts' CPU for each", stores[i].name, perSecond(rate[i]), time.Duration(cost[i]))
		}
		rates, costs = append(rates, rate), append(costs, cost)
	}
	loss := medianOf(rates, func(r [2]float64) float64 { return 1 - r[1]/r[0] })
	b.card.check("single writes lost, against the baseline", percent(loss), "< 3%", loss < 0.03)
	b.card.note("more of the hosts' CPU for each", percent(medianOf(costs, func(c [2]float64) float64 { return c[1]/c[0] - 1 })))
	return nil
}

func (b *bank) againstEtcd(peer *store, clients int) error {
	m, err := b.compare("transfers", clients, []string{"two increments", "read, then write", peer.name + ": read, then write"}, b.increments, b.update, updateEtcd(peer.etcd))
	if err == nil {
		b.card.atLeast("transfers by increments, against etcd", m[0].rate/m[2].rate, 3)
		b.card.atLeast("transfers that read first, against etcd", m[1].rate/m[2].rate, 3)
	}
	return err
}

func (b *bank) total(accounts [][]byte) (sum int, _ error) {
	for some := range slices.Chunk(accounts, 10_000) {
		var read ops.Txn
		for _, key := range some {
			read.Ops = append(read.Ops, ops.Op{Kind: ops.Get, Key: key})
		}
		outcome, err := b.kv.Do(b.ctx, read)
		if err != nil {
			return 0, err
		}
		for _, r := range outcome.Results {
			n, _ := strconv.Atoi(string(r.Value))
			sum += n
		}
	}
	return sum, nil
}

// contend has many clients on few accounts, beside one that reads them all.
func (b *bank) contend() error {
	var hot [][]byte
	for i := range hotAccounts {
		hot = append(hot, fmt.Append(nil, "hot-", i))
	}
	for i, transfer := range []transferFunc{b.increments, b.update} {
		var g errgroup.Group
		done, began := make([]int, hotClients+1), time.Now()
		for client := range done {
			g.Go(func() (err error) {
				// Only what ends in time counts, so that a client which starves until the end shows.
				for ; err == nil; done[client]++ {
					var sum int
					if pair := rand.Perm(hotAccounts); client < hotClients {
						err = transfer(b.ctx, hot[pair[0]], hot[pair[1]])
					} else if sum, err = b.total(hot); sum != 0 {
						err = fmt.Errorf("a read found %d in the accounts", sum)
					}
					if time.Since(began) > 2*b.duration {
						break
					}
				}
				return err
			})
		}
		if err := g.Wait(); err != nil {
			return err
		}
		name, writers, sum := fmt.Sprintf("%d clients on %d accounts, %s", hotClients, hotAccounts, []string{"by increments", "reading first"}[i]), done[:hotClients], 0
		for _, n := range writers {
			sum += n
		}
		b.card.note(name+": transfers a second", fmt.Sprintf("%.0f", float64(sum)/(2*b.duration).Seconds()))
		b.card.check(name+": fewest and most of a client", fmt.Sprint(slices.Min(writers), ", ", slices.Max(writers)), "> 0", slices.Min(writers) > 0)
		b.card.check(name+": reads of all", fmt.Sprint(done[hotClients]), "> 0", done[hotClients] > 0)
	}
	return nil
}

func backupCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	binary := flags.String("binary", "", binaryUsage)
	shards := positiveFlag(flags, "shards", storeShards, "`N` shards")
	clients := positiveFlag(flags, "clients", 128, "`N` blocking clients, which make transfers")
	runs := positiveFlag(flags, "runs", 5, "take `N` backups")
	return func(ctx context.Context, e *env) error {
		program, err := e.daemon(ctx, *binary)
		if err != nil {
			return err
		}
		s := new(store)
		defer s.stop()
		apis, _, err := s.startHosts(ctx, e, program, "--shards", fmt.Sprint(*shards))
		if err != nil {
			return err
		}
		kv, err := kvclient.New(kvclient.Config{Endpoints: apis})
		if err != nil {
			return err
		}
		s.close = kv.Close
		b := &bank{ctx: ctx, kv: kv}
		var slowest atomic.Int64
		var writers sync.WaitGroup
		writing, stop := context.WithCancelCause(ctx)
		defer writers.Wait()
		defer stop(nil)
		for range *clients {
			writers.Go(func() {
				for writing.Err() == nil {
					began := time.Now()
					if err := b.increments(writing, fmt.Append(nil, rand.IntN(100_000)), fmt.Append(nil, rand.IntN(100_000))); err != nil {
						stop(err)
					}
					for took, old := int64(time.Since(began)), slowest.Load(); took > old && !slowest.CompareAndSwap(old, took); {
						old = slowest.Load()
					}
				}
			})
		}
		t, card := table{{"backup", "took", "writes held", "slowest write", "slowest in the second before"}}, newScorecard()
		var longest time.Duration
		for run := range *runs {
			err := pause(writing, time.Second)
			slowest.Store(0)
			if err = errors.Join(err, pause(writing, time.Second)); err != nil {
				return context.Cause(writing)
			}
			before, began := time.Duration(slowest.Swap(0)), time.Now()
			output, err := exec.CommandContext(ctx, program, "backup", filepath.Join(e.dir, fmt.Sprint("backup-", run)), "--endpoints", apis[0]).CombinedOutput()
			match := regexp.MustCompile(`held up for (\S+)`).FindSubmatch(output)
			if err != nil || match == nil {
				return errors.Join(err, fmt.Errorf("the backup printed: %s", output))
			}
			held, err := time.ParseDuration(string(match[1]))
			if err != nil {
				return err
			}
			longest = max(longest, held)
			t.add(fmt.Sprint(run+1), seconds(time.Since(began)), millis(held), millis(time.Duration(slowest.Load())), millis(before))
		}
		if figure := fmt.Sprint("longest hold, with ", *shards, " shards"); *shards <= storeShards {
			card.check(figure, millis(longest), "< 100 ms", longest < 100*time.Millisecond)
		} else {
			card.note(figure, millis(longest))
		}
		return errors.Join(context.Cause(writing), card.printAfter(e.out, t))
	}
}
