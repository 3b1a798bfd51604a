package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

func TestRedisProtocol(t *testing.T) {
	t.Parallel()
	port := harness.Ports(t)
	dev, sh := startDev(t, port, "--shards", "4")
	dial := func(t *testing.T, host int) *respConn {
		return dialRESP(t, fmt.Sprint("127.0.0.1:", port+100+host), nil)
	}

	t.Run("it is the same store", func(t *testing.T) {
		sh.prints("", "", "put", "shared", "1", "--ttl", "1h")
		dial(t, 0).expect("INCR shared => :2", "TTL shared => :3...")
		sh.prints("2", "", "get", "shared")
	})
	t.Run("a key expires on every host", func(t *testing.T) {
		c := dial(t, 0)
		c.expect("SET brief v PX 50 => +OK")
		harness.Eventually(t, func() error {
			if got := c.do("GET", "brief"); got.kind != '_' {
				return fmt.Errorf("GET gives %v", got)
			}
			return nil
		})
		for host := range 3 {
			dial(t, host).expect("GET brief => nil", "TTL brief => :-2", "KEYS brief => []")
		}
	})
	t.Run("WATCH sees other hosts' writes", func(t *testing.T) {
		a, b := dial(t, 0), dial(t, 1)
		a.expect("WATCH {w}absent => +OK")
		b.expect("SET {w}absent 1 => +OK", "DEL {w}absent => :1")
		a.expect("MULTI => +OK", "SET {w}x 1 => +QUEUED", "EXEC => nil", "GET {w}x => nil")
		a.expect("WATCH {w}x => +OK", "MULTI => +OK", "SET other 1 => +QUEUED", "EXEC => [+OK]", "WATCH {w}x other => +OK")
		b.expect("RENAME other elsewhere => +OK")
		a.expect("MULTI => +OK", "MSET one 1 two 2 => +QUEUED", "EXEC => nil", "MGET one two elsewhere => [nil nil $1]")
		a.expect("WATCH {w}"+strings.Repeat("k", ops.MaxKeyBytes)+" => -ERR not executed: key is over...",
			"MULTI => +OK", "SET {w}x 1 => +QUEUED", "EXEC => nil")
	})
	t.Run("unsupported commands say so", func(t *testing.T) {
		dial(t, 0).expect("LPUSH l x => -ERR unknown command 'LPUSH': raft-host does not support it",
			"x\r\n+OK => -ERR unknown command 'x  +OK'...", "CONFIG SET a b => -ERR CONFIG SET takes only...", "CONFIG REWRITE => -ERR unknown subcommand 'REWRITE' of CONFIG: raft-host does not...",
			"MULTI => +OK", "KEYS * => -ERR raft-host does not support 'keys' inside MULTI", "EXEC => -EXECABORT...")
	})
	t.Run("what clients send on their own", func(t *testing.T) {
		c := dial(t, 0)
		c.expect("CONFIG GET save append* => [$appendfsync $always $appendonly $yes $save $]",
			"COMMAND INFO mset nothing => [[$mset :-3 [+write] :1 :-1 :2 [] [] [] []] nil]", "COMMAND GETKEYS mset a 1 b 2 => [$a $b]",
			"COMMAND DOCS get => [$get [$summary $get key...", "CLIENT SETINFO lib-name x => +OK", "CLUSTER INFO => $cluster_state:ok...",
			"CLUSTER SHARDS => [[$slots [...", "CLUSTER SLOTS => [[:0 ...", "INFO cluster => $# Cluster\r\ncluster_enabled:1\r\n",
			"HELLO 3 SETNAME me => [$server $redis $version $7.0.0 $proto :3...", "CLIENT GETNAME => $me", "CLIENT INFO => =txt:id=...", "QUIT => +OK")
		c.expectEnd()
	})
	t.Run("a pipeline may be written before any of it is read", func(t *testing.T) {
		value := strings.Repeat("v", 8<<10)
		var script []string
		for i := range 2000 { // more in each direction than the sockets hold
			script = append(script, "ECHO "+value+" => $"+value, fmt.Sprintf("INCR deep%d => :%d", i%10, i/10+1))
		}
		dial(t, 0).expect(script...)
	})
	t.Run("large pipelines take turns", func(t *testing.T) {
		// Together they are over the host's bound on the requests to one shard.
		r := harness.RunProgram(t, redisTool(t, "benchmark"), nil, "", "-h", "127.0.0.1", "-p", fmt.Sprint(port+100),
			"-t", "set", "-d", "100000", "-P", "16", "-c", "64", "-n", "1024", "--csv")
		if r.Status != 0 || !strings.Contains(r.Stdout, `"SET"`) {
			t.Error(r)
		}
	})
	t.Run("SCAN returns each key once, through any host", func(t *testing.T) {
		var script []string
		for i := range 300 {
			script = append(script, fmt.Sprintf("SET scan:%d v => +OK", i))
		}
		dial(t, 0).expect(script...)
		hosts, seen, pages := []*respConn{dial(t, 0), dial(t, 1)}, map[string]int{}, 0
		for cursor := "0"; pages == 0 || cursor != "0"; pages++ {
			page := hosts[pages%2].do("SCAN", cursor, "MATCH", "scan:*", "COUNT", "30")
			for _, key := range page.items[1].items {
				if seen[key.text]++; seen[key.text] > 1 {
					t.Errorf("%s came twice", key.text)
				}
			}
			cursor = page.items[0].text
		}
		if len(seen) != 300 || pages < 3 {
			t.Errorf("%d keys in %d pages", len(seen), pages)
		}
	})
	t.Run("limits", func(t *testing.T) {
		c, largest := dial(t, 0), strings.Repeat("v", ops.MaxValueBytes)
		c.expect("SET large "+largest+" => +OK", "SET large v"+largest+" => -ERR string exceeds...", "APPEND large v => -ERR string exceeds...",
			"GET large => $"+largest, "DEL large => :1")
		c.raw("SET inline 'a b'\r\n*2\r\n$3\r\nGET\r\n$99999999999\r\n")
		if first, second := c.receive(), c.receive(); first.text != "OK" || !strings.Contains(second.text, "over the limit") {
			t.Errorf("got %v and %v", first, second)
		}
		c.expectEnd()
	})
	t.Run("a web page cannot send commands", func(t *testing.T) {
		c := dial(t, 0)
		c.raw("POST / HTTP/1.1\r\nHost: localhost\r\n\r\nSET planted 1\r\n")
		if got := c.receive(); !strings.Contains(got.text, "not HTTP") {
			t.Errorf("got %v", got)
		}
		c.expectEnd()
		dial(t, 0).expect("GET planted => nil")
	})
	idle := dial(t, 0)
	idle.expect("PING => +PONG")
	dev.Stop()
	idle.expectEnd()
}

func TestRedisTLSAndTokens(t *testing.T) {
	t.Parallel()
	const reader, writer, admin = "reader-0123456789", "writer-0123456789", "admin-0123456789"
	dir := t.TempDir()
	cert, key, trust := selfSigned(t, dir)
	tokens := filepath.Join(dir, "tokens")
	setTokens := func(text string) {
		if err := os.WriteFile(tokens, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	setTokens("read " + reader + "\nwrite " + writer + "\nadmin " + admin + "\n")
	addr := redisCluster(t, []string{"a"}, "--shards", "2", "--api-cert", cert, "--api-key", key, "--api-tokens", tokens).Hosts[0].Spare

	c := dialRESP(t, addr, trust)
	c.expect("GET k => -NOAUTH...", "CLUSTER SLOTS => -NOAUTH...", "HELLO 3 => -NOAUTH...", "AUTH wrong => -WRONGPASS...", "PING => -NOAUTH...",
		"AUTH "+reader+" => +OK", "GET k => nil", "SET k v => -NOPERM...", "MULTI => +OK", "DEL k => -NOPERM...", "EXEC => -EXECABORT...",
		"HELLO 3 AUTH default "+admin+" => [$server...", "FLUSHALL => +OK",
		"AUTH anyone "+writer+" => +OK", "SET k v => +OK", "FLUSHDB => -NOPERM...")
	if shards := c.do("CLUSTER", "SHARDS").String(); !strings.Contains(shards, "tls-port") {
		t.Errorf("CLUSTER SHARDS under TLS gives %s", shards)
	}
	setTokens("admin " + admin + "\n")
	harness.Eventually(t, func() error {
		if got := c.do("GET", "k"); !strings.HasPrefix(got.text, "NOAUTH") {
			return fmt.Errorf("with a revoked token, GET gives %v", got)
		}
		return nil
	})

	stranger := dialRESP(t, addr, trust)
	stranger.raw("*2\r\n$4\r\nAUTH\r\n$100000\r\n")
	if got := stranger.receive(); !strings.Contains(got.text, "over the limit of 16384") {
		t.Errorf("got %v", got)
	}
	stranger.expectEnd()

	open := harness.New(t, "quic").Add("a", "--redis", "0.0.0.0:0")
	if r := harness.Run(t, nil, "", open.Args...); r.Status != 1 || !strings.Contains(r.Stderr, "not a loopback address") {
		t.Errorf("Redis off loopback without tokens: %v", r)
	}
}
