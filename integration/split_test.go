package integration

import (
	"fmt"
	"strings"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestRedisClientsFollowSplits(t *testing.T) {
	t.Parallel()
	for _, redirect := range []bool{false, true} {
		t.Run(fmt.Sprint("redirect=", redirect), func(t *testing.T) {
			t.Parallel()
			c := redisCluster(t, []string{"a", "b", "c"}, "--shards", "1", fmt.Sprint("--redis-redirect=", redirect))
			clustered := goredis.NewClusterClient(&goredis.ClusterOptions{Addrs: []string{c.Host("a").Spare}, ReadTimeout: harness.Patience, MaxRedirects: 32})
			defer clustered.Close()
			load := &redisLoad{t: t}
			defer load.stop()
			load.start("cluster", readsItsWrites(clustered))
			load.start("pipeline", inOrder(clustered))
			if !redirect {
				plain := goredis.NewClient(&goredis.Options{Addr: c.Host("b").Spare, ReadTimeout: harness.Patience, MaxRetries: -1})
				t.Cleanup(func() { _ = plain.Close() })
				load.start("plain", inOrder(plain))
			}
			for _, id := range []string{"1", "1", "2"} {
				load.awaitProgress()
				c.Must("shard", "split", id)
			}
			load.awaitProgress()

			var slots []string
			for _, s := range c.Shards() {
				slots = append(slots, fmt.Sprint(s.Slots))
			}
			if got := strings.Join(slots, ""); got != "[0 4095][4096 8191][8192 12287][12288 16383]" {
				t.Errorf("the shards have slots %s", got)
			}
			// The key "a" is in the last child, which alone is led by c.
			for id, name := range map[string]string{"1": "a", "2": "a", "3": "a", "4": "c"} {
				c.Must("shard", "lead", id, "--to", name)
			}
			load.awaitProgress()
			load.stop()
			raw, want := dialRESP(t, c.Host("a").Spare, nil), "+OK"
			if redirect {
				want = "-MOVED 15495 " + c.Host("c").Spare
			}
			harness.Eventually(t, func() error {
				if got := raw.do("SET", "a", "1").String(); got != want {
					c.Must("shard", "lead", "4", "--to", "c") // in case a stall has moved the leader
					return fmt.Errorf("got %s, want %s", got, want)
				}
				return nil
			})
			c.Must("verify")
		})
	}
}
