package integration

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

// A redisLoad is clients that each increment counters of their own in all shards.
type redisLoad struct {
	t       *testing.T
	rounds  []*atomic.Int64
	stopped atomic.Bool
	clients sync.WaitGroup
}

const redisCounters = 8

func (l *redisLoad) start(name string, round func(ctx context.Context, key string) error) {
	rounds, ctx := new(atomic.Int64), l.t.Context()
	l.rounds = append(l.rounds, rounds)
	l.clients.Go(func() {
		for i := 0; !l.stopped.Load(); i++ {
			if err := round(ctx, fmt.Sprint(name, i%redisCounters)); err != nil {
				if ctx.Err() == nil {
					l.t.Errorf("%s: %v", name, err)
				}
				return
			}
			rounds.Add(1)
		}
	})
}

func (l *redisLoad) awaitProgress() {
	for i, rounds := range l.rounds {
		goal := rounds.Load() + redisCounters
		harness.Eventually(l.t, func() error {
			if l.t.Failed() {
				l.t.FailNow()
			}
			if rounds.Load() < goal {
				return fmt.Errorf("client %d is stuck", i)
			}
			return nil
		})
	}
}

func (l *redisLoad) stop() {
	l.stopped.Store(true)
	l.clients.Wait()
}

// inOrder is for a client whose host stays up. Whatever happens behind that host,
// each write must count once, and each read see exactly the writes before it.
func inOrder(client goredis.Cmdable) func(context.Context, string) error {
	counts := map[string]int64{}
	return func(ctx context.Context, key string) error {
		results, err := client.Pipelined(ctx, func(p goredis.Pipeliner) error {
			for range 8 {
				p.Incr(ctx, key)
				p.Get(ctx, key)
			}
			return nil
		})
		for i := 0; i < len(results) && err == nil; i += 2 {
			counts[key]++
			if sum, read := results[i].(*goredis.IntCmd).Val(), results[i+1].(*goredis.StringCmd).Val(); sum != counts[key] || read != fmt.Sprint(sum) {
				err = fmt.Errorf("increment %d of %s gave %d, and the read after it %s", counts[key], key, sum, read)
			}
		}
		return err
	}
}

// readsItsWrites is for a client that loses connections, and so may resend.
func readsItsWrites(client goredis.Cmdable) func(context.Context, string) error {
	n := 0
	return func(ctx context.Context, key string) error {
		n++
		ctx, cancel := context.WithTimeout(ctx, harness.Patience)
		defer cancel()
		for {
			var got int
			err := client.Set(ctx, key, n, 0).Err()
			if err == nil {
				got, err = client.Get(ctx, key).Int()
			}
			_, answered := err.(goredis.Error) //nolint:errorlint // go-redis does not wrap replies
			switch {
			case err == nil && got != n:
				return fmt.Errorf("%s is %d after it was set to %d", key, got, n)
			case err == nil || answered && !strings.HasPrefix(err.Error(), "MOVED") || ctx.Err() != nil:
				return err
			}
		}
	}
}

func TestRedisClientsThroughAMoveAndALeadersDeath(t *testing.T) {
	t.Parallel()
	for redirect, transport := range map[bool]string{false: "tcp", true: "quic"} {
		t.Run(fmt.Sprint("redirect=", redirect), func(t *testing.T) {
			t.Parallel()
			testRedisClients(t, transport, redirect)
		})
	}
}

func testRedisClients(t *testing.T, transport string, redirect bool) {
	c := redisCluster(t, []string{"a", "b", "c", "d"}, "--shards", "4", "--transport", transport, fmt.Sprint("--redis-redirect=", redirect))
	c.Must("shard", "move", "--all", "--to", "a,b,c")
	entry := c.Host("a") // it survives, and ends with no replica
	var addrs []string
	for _, h := range c.Hosts {
		addrs = append(addrs, h.Spare)
	}
	// A cluster client learns of a death only by asking again.
	clustered := goredis.NewClusterClient(&goredis.ClusterOptions{Addrs: addrs, ReadTimeout: harness.Patience, ClusterStateReloadInterval: 200 * time.Millisecond})
	defer clustered.Close()
	load := &redisLoad{t: t}
	defer load.stop()
	load.start("cluster", readsItsWrites(clustered))
	for protocol := 2; protocol <= 3 && !redirect; protocol++ {
		plain := goredis.NewClient(&goredis.Options{Addr: entry.Spare, Protocol: protocol, ReadTimeout: harness.Patience, MaxRetries: -1})
		t.Cleanup(func() { _ = plain.Close() })
		load.start(fmt.Sprint("plain", protocol), inOrder(plain))
	}
	load.awaitProgress()

	c.Must("shard", "move", "--all", "--to", "b,c,d")
	load.awaitProgress()
	// A cluster mode of redis-benchmark needs two masters, before and after.
	for i, name := range []string{"b", "c", "d", "b"} {
		c.Must("shard", "lead", fmt.Sprint(i+1), "--to", name)
	}
	t.Run("after the move", func(t *testing.T) { checkRedisTools(t, c, entry, redirect) })
	c.Host("b").Kill()
	load.awaitProgress()
	load.stop()
	t.Run("after the death", func(t *testing.T) { checkRedisTools(t, c, entry, redirect) })

	ctx := t.Context()
	err := clustered.Watch(ctx, func(tx *goredis.Tx) error {
		_, err := tx.TxPipelined(ctx, func(p goredis.Pipeliner) error { return p.MSet(ctx, "{t}a", 1, "{t}b", 2).Err() })
		return err
	}, "{t}a")
	if got := fmt.Sprint(clustered.MGet(ctx, "{t}a", "{t}b").Val()); err != nil || got != "[1 2]" {
		t.Errorf("a transaction gave %v, and left %s", err, got)
	}
	if redirect {
		harness.Eventually(t, func() error {
			want := strings.Count(c.Must("scan"), "\n")
			got, err := clustered.DBSize(ctx).Result()
			if err == nil && got != int64(want) {
				return fmt.Errorf("the hosts' DBSIZE add up to %d, want %d", got, want)
			}
			return err
		})
	}
}

// checkRedisTools enters by a host that leads nothing.
func checkRedisTools(t *testing.T, c *harness.Cluster, entry *harness.Host, redirect bool) {
	raw := dialRESP(t, entry.Spare, nil)
	slot := ops.Slot([]byte("tool"))
	harness.Eventually(t, func() error {
		owners, want := raw.do("CLUSTER", "SLOTS"), "$"
		for _, s := range c.Shards() {
			leader := c.Host(s.Leader)
			if leader == nil || !leader.Running() {
				return fmt.Errorf("shard %d has no leader", s.ID)
			}
			if owner := slotOwner(owners, s.Slots[0]); owner != leader.Spare {
				return fmt.Errorf("CLUSTER SLOTS gives shard %d to %s, but %s leads it", s.ID, owner, leader.Spare)
			}
			if redirect && s.Slots[0] <= slot && slot <= s.Slots[1] {
				want = fmt.Sprint("-MOVED ", slot, " ", leader.Spare)
			}
		}
		if got := raw.do("GETRANGE", "tool", "9", "9").String(); got != want {
			return fmt.Errorf("got %s, want %s", got, want)
		}
		return nil
	})
	if redirect {
		// A redirected WATCH fails its own transaction, and not one that merely comes later.
		raw.expect("WATCH tool => -MOVED...", "MULTI => +OK", "DEL tool => +QUEUED", "EXEC => nil")
		raw.expect("WATCH tool => -MOVED...", "MULTI => +OK", "DEL other => +QUEUED", "EXEC => -MOVED...")
	}
	raw.expect("READONLY => +OK", "EXISTS missing => :0")

	_, port, _ := net.SplitHostPort(entry.Spare)
	run := func(t *testing.T, tool, want string, args ...string) {
		t.Helper()
		r := harness.RunProgram(t, redisTool(t, tool), nil, "", append([]string{"-h", "127.0.0.1", "-p", port}, args...)...)
		if r.Status != 0 || !strings.Contains(r.Stdout, want) || strings.Contains(r.Stderr, "Could not fetch") {
			t.Errorf("%s %s: want %q, got %v", tool, args, want, r)
		}
	}
	t.Run("redis-cli", func(t *testing.T) {
		run(t, "cli", "OK", "-c", "set", "tool", "41")
		run(t, "cli", "42", "-c", "-3", "incr", "tool")
		run(t, "cli", map[bool]string{false: "42", true: "MOVED"}[redirect], "get", "tool")
	})
	t.Run("redis-benchmark", func(t *testing.T) {
		args := []string{"-t", "set,get,incr,mset", "-n", "320", "-c", "4", "-P", "16", "--csv"}
		run(t, "benchmark", "MSET", append(args, "--cluster")...)
		if !redirect {
			run(t, "benchmark", "MSET", args...)
		}
	})
}

func slotOwner(slots respValue, slot int) string {
	for _, run := range slots.items {
		var first, last int
		if _, err := fmt.Sscan(run.items[0].text+" "+run.items[1].text, &first, &last); err == nil && first <= slot && slot <= last {
			return net.JoinHostPort(run.items[2].items[0].text, run.items[2].items[1].text)
		}
	}
	return ""
}
