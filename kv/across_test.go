package kv

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// withNodes runs a test on three hosts with four shards, in simulated time.
func withNodes(t *testing.T, test func(context.Context, *testing.T, []node)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, nodes := startNodes(t, t.TempDir(), "abc", 4)
		test(ctx, t, nodes)
	})
}

// keyOn returns the nth key of a shard of four.
func keyOn(shard, nth int) string {
	for i := 0; ; i++ {
		if key := fmt.Sprint("key", i); ops.Slot([]byte(key))/(ops.Slots/4) == shard {
			if nth--; nth < 0 {
				return key
			}
		}
	}
}

func increase(key string, n int64) ops.Op { return ops.Op{Kind: ops.Increment, Key: []byte(key), N: n} }

func expectValue(ctx context.Context, t *testing.T, n node, key, want string) {
	t.Helper()
	if e, err := n.Get(ctx, []byte(key)); string(e.Value) != want || (err != nil) != (want == "") {
		t.Fatalf("%s is %q, want %q: %v", key, e.Value, want, err)
	}
}

// randomTxn returns the same transaction for the same seed, on keys with or without a tag.
func randomTxn(seed uint64, tag string, versions map[string]uint64) (txn ops.Txn) {
	r := rand.New(rand.NewPCG(seed, 0))
	key := func() []byte { return fmt.Append(nil, tag, "k", r.IntN(5)) }
	for range r.IntN(5) / 3 * 2 {
		k := key()
		txn.Guards = append(txn.Guards, []ops.Guard{{Key: k, N: versions[string(k)]}, {Key: k, N: versions[string(k)]}, {Key: k, Test: ops.Exists}}[r.IntN(3)])
	}
	kinds := []ops.Kind{ops.Get, ops.Stat, ops.Put, ops.Put, ops.Delete, ops.Increment, ops.Append, ops.Expire, ops.Copy, ops.Renew}
	if r.IntN(5) == 0 {
		kinds = kinds[:2]
	}
	for range 2 + r.IntN(4) {
		o := ops.Op{Kind: kinds[r.IntN(len(kinds))], Key: key(), Value: []byte([]string{"1", "2", "x"}[r.IntN(3)]), N: 1, Return: r.IntN(4) == 0}
		o.If = []ops.Condition{0, 0, 0, 0, 0, ops.IfAbsent, ops.IfPresent, ops.IfChained}[r.IntN(8)]
		if source := key(); o.Kind == ops.Copy {
			o.Value = source
		} else if (o.Kind == ops.Put || o.Kind == ops.Expire || o.Kind == ops.Renew) && r.IntN(2) == 0 {
			o.Expiry = at([]int64{1, 1 << 50, 1 << 51}[r.IntN(3)])
		}
		txn.Ops = append(txn.Ops, o)
	}
	txn.Partial = r.IntN(2) == 0
	return txn
}

func TestATransactionAcrossSlotsDoesWhatItWouldInOne(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		versions := map[string]uint64{}
		for seed := range uint64(400) {
			var told [2]string
			for i, tag := range []string{"{one}", ""} {
				txn := randomTxn(seed, tag, versions)
				txn.ID = shard.RequestID{Client: uint64(1 + i), Seq: 1 + seed, Floor: 1 + seed}
				outcome, err := nodes[seed%3].Do(ctx, txn)
				if txn.Writes() {
					again, retried := nodes[(seed+1)%3].Do(ctx, txn)
					if got, want := fmt.Sprint(again.Results, retried), fmt.Sprint(outcome.Results, err); got != want {
						t.Fatalf("seed %d: a retry got %s, want %s", seed, got, want)
					}
				}
				if guard, ok := errors.AsType[*ops.GuardError](err); ok {
					err = fmt.Errorf("guard %d", guard.Guard)
				}
				for j, r := range outcome.Results {
					key := string(txn.Ops[j].Key)
					if r.Err == 0 && r.Version != 0 && r.Version < versions[key] {
						t.Fatalf("seed %d: the version of %s falls from %d to %d", seed, key, versions[key], r.Version)
					} else if r.Err == 0 {
						versions[key] = r.Version
					}
					outcome.Results[j].Version = min(r.Version, 1)
				}
				told[i] = fmt.Sprint(outcome.Results, err)
			}
			if told[0] != told[1] {
				t.Fatalf("seed %d: %+v\ngives %s in one slot, and\n      %s across slots", seed, randomTxn(seed, "", versions), told[0], told[1])
			}
		}
	})
}

func TestEveryClientOfAFewAccountsMakesProgress(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		const accounts, clients = 10, 24
		var all ops.Txn
		for i := range accounts {
			all.Ops = append(all.Ops, on(ops.Get, fmt.Sprint("account", i)))
		}
		w := startWatch(ctx, t, nodes[0], ops.WatchRequest{})
		// Each goes on until all have had their turns, so one that starves runs into the deadline.
		var turns, running sync.WaitGroup
		done, stop := context.WithCancel(ctx)
		repeat := func(times int, do func() error) {
			turns.Add(times)
			running.Go(func() {
				for n := 0; n < times || done.Err() == nil; n++ {
					if err := do(); err != nil {
						t.Error(err)
					}
					if time.Sleep(time.Millisecond / 10); n < times {
						turns.Done()
					}
				}
			})
		}
		for i := range clients {
			repeat(5, func() error {
				pair := rand.Perm(accounts)
				_, err := nodes[i%3].Do(ctx, ops.Txn{Ops: []ops.Op{increase(fmt.Sprint("account", pair[0]), -1), increase(fmt.Sprint("account", pair[1]), 1)}})
				return err
			})
		}
		repeat(5, func() error {
			outcome, err := nodes[1].Do(ctx, all)
			sum := 0
			for _, r := range outcome.Results {
				n, _ := strconv.Atoi(string(r.Value))
				sum += n
			}
			if sum != 0 {
				return fmt.Errorf("the accounts come to %d", sum)
			}
			return err
		})
		repeat(5, func() error { _, err := nodes[2].Increment(ctx, []byte("account0"), 0); return err })
		repeat(5, func() error { _, err := nodes[2].Scan(ctx, ops.Scan{}); return err })
		repeat(1, sync.OnceValue(func() error { _, err := nodes[0].Split(ctx, ops.Slot([]byte("account3"))); return err }))
		turns.Wait()
		stop()
		running.Wait()

		// The events come to the same values, and none is repeated.
		outcome, err := nodes[0].Do(ctx, all)
		must(t, err)
		last := map[string]uint64{}
		for e, err := range w.Events(ctx) {
			if must(t, err); e.Version <= last[string(e.Key)] {
				t.Fatalf("%s has version %d after %d", e.Key, e.Version, last[string(e.Key)])
			}
			last[string(e.Key)] = e.Version
			if slices.EqualFunc(all.Ops, outcome.Results, func(o ops.Op, r ops.Result) bool { return last[string(o.Key)] == r.Version }) {
				break
			}
		}
	})
}

// update adds to some keys by reading them in turn first, and returns how many attempts that took.
func update(ctx context.Context, n node, amounts map[string]int) (attempts int, _ error) {
	read := ops.Txn{Consistency: ops.InTurn}
	for key := range amounts {
		read.Ops = append(read.Ops, on(ops.Get, key))
	}
	for {
		attempts++
		found, err := n.Do(ctx, read)
		if err != nil {
			return attempts, err
		}
		write := ops.Txn{Turn: found.Turn}
		for i, r := range found.Results {
			key := string(read.Ops[i].Key)
			old, _ := strconv.Atoi(string(r.Value))
			write.Guards, write.Ops = append(write.Guards, ops.Guard{Key: []byte(key), N: r.Version}), append(write.Ops, put(key, fmt.Sprint(old+amounts[key])))
		}
		if _, err = n.Do(ctx, write); !errors.Is(err, ops.ErrGuard) {
			return attempts, err
		}
		read.Turn = found.Turn
	}
}

func TestThoseWhoReadInTurnNeitherStarveNorPoll(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		const clients, each = 24, 4
		a, b := keyOn(0, 0), keyOn(2, 0)
		var running sync.WaitGroup
		var attempts atomic.Int64
		began := time.Now()
		for i := range clients {
			running.Go(func() {
				amounts := []map[string]int{{a: 1, b: 1}, {a: 1}}[i%2]
				for range each {
					time.Sleep(time.Duration(1+i) * time.Microsecond) // or else hosts would give out the same turn
					n, err := update(ctx, nodes[i%3], amounts)
					if attempts.Add(int64(n)); err != nil {
						t.Error(err)
					}
				}
			})
		}
		running.Wait()
		// Had each waited for a timer, they would have taken seconds.
		if took := time.Since(began); attempts.Load() > 2*clients*each || took > time.Second {
			t.Errorf("%d updates took %d attempts, and %v of simulated time", clients*each, attempts.Load(), took)
		}
		expectValue(ctx, t, nodes[0], a, fmt.Sprint(clients*each))
		expectValue(ctx, t, nodes[1], b, fmt.Sprint(clients*each/2))
	})
}

func TestATurnThatIsNeverUsedHoldsUpOnlyWritesAndNotForLong(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		a, b := keyOn(0, 0), keyOn(2, 0)
		_, err := nodes[0].Do(ctx, ops.Txn{Ops: []ops.Op{on(ops.Get, a), on(ops.Get, b)}, Consistency: ops.InTurn})
		must(t, err)
		must(t, nodes[0].close())
		began := time.Now()
		write := nodes[1].Submit(ctx, only(increase(a, 1)))
		if !write.Blocked() {
			t.Fatal("a write has passed the turn")
		}
		expectValue(ctx, t, nodes[2], b, "")
		_, err = write.Wait()
		if took := time.Since(began); err != nil || took > 3*time.Second {
			t.Fatalf("the write took %v of simulated time: %v", took, err)
		}
	})
}

func TestATurnCannotBeKeptForEver(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		a := keyOn(0, 0)
		read := ops.Txn{Ops: []ops.Op{on(ops.Get, a)}, Consistency: ops.InTurn}
		for _, c := range []struct {
			madeUp      uint64
			least, most time.Duration
		}{{0, 5 * time.Second, 13 * time.Second}, {1, 0, 3 * time.Second}} {
			read.Turn = c.madeUp
			found, err := nodes[0].Do(ctx, read)
			must(t, err)
			time.Sleep(time.Millisecond) // or else the write could be of the same age
			began, before := time.Now(), found.Results[0].Version
			var writing sync.WaitGroup
			writing.Go(func() { _, _ = nodes[1].Increment(ctx, []byte(a), 1) })
			for found.Results[0].Version == before && time.Since(began) <= c.most {
				time.Sleep(100 * time.Millisecond)
				read.Turn = cmp.Or(c.madeUp, found.Turn)
				found, err = nodes[0].Do(ctx, read)
				must(t, err)
			}
			if took := time.Since(began); took < c.least || took > c.most {
				t.Errorf("%+v: the write was held up for %v of simulated time", c, took)
			}
			writing.Wait()
			_, err = nodes[0].Do(ctx, ops.Txn{Ops: read.Ops, Turn: found.Turn})
			must(t, err)
		}
	})
}

// A deadCaller sends the steps of one transaction by hand.
type deadCaller struct {
	ctx     context.Context
	t       *testing.T
	n       node
	attempt txnfmt.Attempt
	ops     []ops.Op
}

func newDeadCaller(ctx context.Context, t *testing.T, n node, list ...ops.Op) deadCaller {
	now := uint64(time.Now().UnixMicro())
	return deadCaller{ctx, t, n, txnfmt.Attempt{ID: txnfmt.ID{Born: now, Nonce: rand.Uint64()}, Time: now}, list}
}

func (c deadCaller) send(op txnfmt.Op, part int) txnfmt.Status {
	c.t.Helper()
	var keys []string
	for _, o := range c.ops {
		keys = append(keys, ops.SlotKey(ops.Slot(o.Key)))
	}
	q := txnfmt.Request{Op: op, Attempt: c.attempt, First: keys[part], Last: keys[part], Proposal: &txnfmt.Proposal{
		Parts: []txnfmt.Part{{Index: part, Key: keys[part], Command: encodeTxn(new(only(c.ops[part])), view{})}}, Total: len(keys), Home: keys[0], ResultBytes: 1 << 10,
	}}
	if part == 0 {
		q.Proposal.Keys = keys
	}
	result, err := c.n.keys.Write(c.ctx, keys[part], q.Append(txnfmt.Begin(0)))
	must(c.t, err)
	in := txnfmt.NewReader(result)
	return in.Reply().Status
}

func (c deadCaller) prepare(parts ...int) deadCaller {
	c.t.Helper()
	for _, part := range parts {
		if status := c.send(txnfmt.Prepare, part); status != txnfmt.OK {
			c.t.Fatalf("part %d has status %d", part, status)
		}
	}
	return c
}

func TestShardsFinishWhatADeadCallerLeft(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		for i, c := range []struct {
			prepared, committed []int
			split               bool
			want                string
		}{
			{prepared: []int{0}}, {prepared: []int{1}},
			{prepared: []int{0, 1}, want: "1"}, {prepared: []int{0, 1}, split: true, want: "1"},
			{prepared: []int{0, 1}, committed: []int{0}, want: "1"}, {prepared: []int{0, 1}, committed: []int{1}, want: "1"},
			{prepared: []int{0, 1}, committed: []int{0, 1}, want: "1"},
		} {
			a, b := keyOn(0, i), keyOn(2, i)
			caller := newDeadCaller(ctx, t, nodes[0], increase(a, 1), increase(b, 1)).prepare(c.prepared...)
			began := time.Now()
			for _, part := range c.committed {
				caller.send(txnfmt.Commit, part)
			}
			if c.split {
				_, err := nodes[1].Split(ctx, ops.Slot([]byte(b)))
				must(t, err)
			}
			expectValue(ctx, t, nodes[1], a, c.want)
			expectValue(ctx, t, nodes[2], b, c.want)
			if took := time.Since(began); took > 3*time.Second {
				t.Errorf("%+v: the keys were blocked for %v of simulated time", c, took)
			}
			if len(c.prepared) == 1 && caller.send(txnfmt.Prepare, 1-c.prepared[0]) != txnfmt.TooOld {
				t.Errorf("%+v: a late prepare was taken", c)
			}
			for slices.ContainsFunc(nodes, func(n node) bool { return len(n.db.transactions.Busy()) > 0 }) {
				time.Sleep(100 * time.Millisecond)
				must(t, ctx.Err())
			}
		}
	})
}

func TestAShardWithoutAQuorumBlocksOnlyTheKeysConcerned(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		a, b, free := keyOn(0, 0), keyOn(2, 0), keyOn(0, 1)
		must(t, nodes[0].cluster.Move(ctx, shard.Change{Voters: []shard.HostID{nodes[2].host.ID()}}, 3))
		newDeadCaller(ctx, t, nodes[0], put(a, "1"), put(b, "1")).prepare(0, 1)
		must(t, nodes[2].close())
		time.Sleep(10 * time.Second)
		doubts := nodes[1].cluster.Doubts(ctx)
		if len(doubts) != 1 || !doubts[0].Settled.IsZero() || string(bytes.Join(doubts[0].Keys, nil)) != a || !bytes.Contains([]byte(doubts[0].Cause), []byte("shard 3")) {
			t.Fatalf("the doubts are %+v", doubts)
		}
		brief, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		var blocked []*Pending
		for _, key := range []string{a, b} {
			blocked = append(blocked, nodes[0].Submit(brief, ops.Txn{Ops: []ops.Op{put(free, "lost"), put(key, "lost")}}))
		}
		time.Sleep(time.Second)
		_, err := nodes[1].Increment(brief, []byte(free), 1)
		must(t, err)
		for _, p := range blocked {
			if _, err := p.Wait(); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, shard.ErrOutcomeUnknown) {
				t.Fatal(err)
			}
		}
		_, err = nodes[1].Do(ctx, ops.Txn{Ops: []ops.Op{on(ops.Get, a)}, Consistency: ops.Stale})
		must(t, err)
	})
}

func TestASequenceKeepsItsOrderPastALock(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		a := keyOn(0, 0)
		caller := newDeadCaller(ctx, t, nodes[0], put(a, "0"), put(keyOn(2, 0), "0")).prepare(0, 1)
		q := nodes[1].NewSequence(nodes[1].keys.Map())
		first := q.Submit(ctx, only(ops.Op{Kind: ops.Append, Key: []byte(a), Value: []byte("1")}))
		if !first.Blocked() {
			t.Fatal("the first write met no lock")
		}
		caller.send(txnfmt.Commit, 0)
		for _, p := range []*Pending{first, q.Submit(ctx, only(ops.Op{Kind: ops.Append, Key: []byte(a), Value: []byte("2")}))} {
			p.Blocked()
			_, err := p.Wait()
			must(t, err)
		}
		expectValue(ctx, t, nodes[2], a, "012")
	})
}

func TestExpiryFlushAndWatchesRespectLocks(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		a, b := keyOn(0, 0), keyOn(2, 0)
		_, err := nodes[0].Do(ctx, only(putUntil(a, "lease", time.Now().UnixMilli()+200)))
		must(t, err)
		newDeadCaller(ctx, t, nodes[0], on(ops.Renew, a), put(b, "new")).prepare(0, 1)
		w := startWatch(ctx, t, nodes[1], ops.WatchRequest{Initial: true})
		expectValue(ctx, t, nodes[2], a, "lease")

		newDeadCaller(ctx, t, nodes[0], put(a, "late"), put(b, "late")).prepare(0, 1)
		must(t, nodes[2].Flush(ctx))
		expectValue(ctx, t, nodes[1], a, "")
		expectValue(ctx, t, nodes[1], b, "")
		events, flushes := map[string]string{}, 0
		for e, err := range w.Events(ctx) {
			if must(t, err); len(e.Key) > 0 {
				events[string(e.Key)] += fmt.Sprintf("%v %s;", e.Type, e.Value)
			} else if flushes += int(bit(e.Type == ops.EventFlush)); flushes == 4 {
				break
			}
		}
		if events[a] != "put lease;put late;" || events[b] != "put new;put late;" {
			t.Fatalf("the events are %v", events)
		}
	})
}

func TestAWriteThatMetALockCountsOnce(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		a := keyOn(0, 0)
		newDeadCaller(ctx, t, nodes[0], increase(a, 1), increase(keyOn(2, 0), 1)).prepare(0, 1)
		txn := ops.Txn{Ops: []ops.Op{increase(a, 10)}, ID: shard.RequestID{Client: 7, Seq: 1}}
		var retries sync.WaitGroup
		for _, n := range nodes {
			retries.Go(func() {
				if outcome, err := n.Do(ctx, txn); err != nil || outcome.Results[0].N != 11 {
					t.Errorf("a retry got %+v, %v", outcome, err)
				}
			})
		}
		retries.Wait()
		expectValue(ctx, t, nodes[1], a, "11")
	})
}

func TestTransactionsAtTheLimits(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		var wide ops.Txn
		for i := range ops.MaxOps / 2 {
			wide.Ops = append(wide.Ops, increase(fmt.Sprint(i), 1))
		}
		outcome, err := nodes[0].Do(ctx, wide)
		if must(t, err); outcome.Results[len(wide.Ops)-1].N != 1 {
			t.Fatal("the last result is wrong")
		}
		a, b, large := keyOn(0, 0), keyOn(2, 0), string(make([]byte, ops.MaxValueBytes))
		_, err = nodes[0].Put(ctx, []byte(a), []byte(large))
		must(t, err)
		_, err = nodes[1].Do(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Copy, Key: []byte(b), Value: []byte(a)}}})
		must(t, err)
		for _, txn := range []ops.Txn{{Ops: []ops.Op{put(a, large), put(b, large)}}, {Ops: []ops.Op{on(ops.Get, a), on(ops.Get, b)}}} {
			if _, err = nodes[2].Do(ctx, txn); !errors.Is(err, ops.ErrTxnTooLarge) {
				t.Fatal(err)
			}
		}
	})
}

func TestLevelOneRefusesATransactionAcrossSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, nodes := startNodesUpTo(t, t.TempDir(), "abc", 1, 1)
		if _, err := nodes[0].Do(ctx, ops.Txn{Ops: []ops.Op{put("a", "1"), put("b", "1")}}); !errors.Is(err, ops.ErrCrossSlot) || !errors.Is(err, shard.ErrNeedsUpgrade) {
			t.Fatal(err)
		}
		// The API sends one reason, and by this one a client knows to do without a turn.
		if _, err := nodes[0].Do(ctx, ops.Txn{Ops: []ops.Op{on(ops.Get, "a")}, Consistency: ops.InTurn}); errors.Is(err, ops.ErrCrossSlot) || !errors.Is(err, shard.ErrNeedsUpgrade) {
			t.Fatal(err)
		}
	})
}
