package daemon_test

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/admin/commands"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/daemon"
	"github.com/rafthost/raft-host/internal/daemon/redis"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/transport/identity"
)

const (
	monitor, tenant, owner       = "monitor-0123456789abcdef", "tenant-0123456789abcdef", "owner-0123456789abcdef"
	reader, writer, tenantReader = "reader-0123456789abcdef", "writer-0123456789abcdef", "tenant-reader-0123456789abcdef"

	otherTokens = "monitor " + monitor + " name=prometheus\nadmin " + owner + " name=alice\n" +
		"read " + reader + "\nwrite " + writer + " name=writer\nread " + tenantReader + " prefix=a/\n"
)

// A guarded daemon has a tenant, whose token is limited to "a/" and to the bytes 0xff and 0.
type guarded struct {
	*testing.T
	*daemon.Server
	tokens string

	mu  sync.Mutex
	log bytes.Buffer
}

func startGuarded(t *testing.T) *guarded {
	t.Parallel()
	g := &guarded{T: t, tokens: filepath.Join(t.TempDir(), "tokens")}
	g.limitTenant("prefix=a/ prefix=%ff%00")
	id, err := identity.FromKey(identity.GenerateKey())
	g.check(err)
	g.Server, err = daemon.Start(daemon.Config{
		Host:      host.Config{Name: "a", Dir: t.TempDir(), Logger: slog.New(slog.NewTextHandler(g, nil))},
		Transport: "tcp", Listen: "127.0.0.1:0", Identity: id, Shards: 2, API: "127.0.0.1:0", Redis: "127.0.0.1:0",
		Access: admin.Access{TokensFile: g.tokens},
	})
	g.check(err)
	t.Cleanup(func() { g.check(g.Close()) })
	g.check(g.Ready(t.Context()))
	for _, key := range []string{"a", "a/1", "a/2", "a0", "b/{t}secret", "\xff\x00k"} {
		_, err := g.client(owner).Put(t.Context(), []byte(key), []byte("1"))
		g.check(err)
	}
	return g
}

func (g *guarded) Write(p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.log.Write(p)
}

func (g *guarded) logged() string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.log.String()
}

func (g *guarded) check(err error) {
	g.Helper()
	if err != nil {
		g.Fatal(err)
	}
}

func (g *guarded) limitTenant(prefixes string) {
	g.check(os.WriteFile(g.tokens, []byte(otherTokens+"write "+tenant+" name=shop "+prefixes), 0o600))
	if g.Server != nil {
		g.Reload()
	}
}

func (g *guarded) client(token string) *client.Client {
	c, err := client.New(client.Config{Endpoints: []string{g.APIAddr()}, Token: token})
	g.check(err)
	g.Cleanup(func() { c.Close() })
	return c
}

// send posts JSON, or without a body gets a page. A streaming procedure gets its envelope.
func (g *guarded) send(token, path, body string, streams bool) *http.Response {
	g.Helper()
	method, contentType := http.MethodPost, "application/json"
	if streams {
		body, contentType = "\x00\x00\x00\x00"+string([]byte{byte(len(body))})+body, "application/connect+json"
	} else if body == "" {
		method = http.MethodGet
	}
	ctx, cancel := context.WithTimeout(g.Context(), time.Minute)
	r, err := http.NewRequestWithContext(ctx, method, "http://"+g.APIAddr()+path, strings.NewReader(body))
	g.check(err)
	r.Header.Set("Content-Type", contentType)
	r.Header.Set("Authorization", "Bearer "+token)
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	res, err := transport.RoundTrip(r)
	g.Cleanup(func() { cancel(); transport.CloseIdleConnections() })
	g.check(err)
	return res
}

// first returns an answer up to the end of its first object, so that a stream need not end.
func (g *guarded) first(token, path, body string, streams bool) string {
	res := g.send(token, path, body, streams)
	defer res.Body.Close()
	text, _ := bufio.NewReader(res.Body).ReadString('}') // an answer may have no object
	return res.Status + " " + text
}

func (g *guarded) all(token, path, body string) string {
	res := g.send(token, path, body, false)
	defer res.Body.Close()
	text, err := io.ReadAll(res.Body)
	g.check(err)
	return res.Status + " " + string(text)
}

// Any procedure that is not named here must be refused to a monitor, and to a token with prefixes
// when it asks about the empty key, or about all keys.
func TestEveryProcedureIsRefusedUnlessItShowsNoKeys(t *testing.T) {
	g := startGuarded(t)
	forAnyToken := map[protoreflect.Name]bool{"ListHosts": true, "ListShards": true, "PlanBalance": true, "InspectHosts": true}
	// The streams are tested through the Go client, below.
	forTenants := map[protoreflect.Name]bool{"Routes": true, "Pipeline": true, "WatchMany": true}
	bodies := map[protoreflect.Name]string{"DeleteRange": `{"all":true}`, "Txn": `{"guards":[{}]}`}
	found := 0
	for path, m := range procedures {
		for token, allowed := range map[string]bool{monitor: forAnyToken[m.Name()], tenant: forAnyToken[m.Name()] || forTenants[m.Name()]} {
			answer := g.first(token, path, cmp.Or(bodies[m.Name()], "{}"), m.IsStreamingClient() || m.IsStreamingServer())
			if refused := strings.Contains(answer, "permission_denied"); refused == allowed || allowed && !strings.HasPrefix(answer, "200") {
				t.Errorf("%s with %s: %q", path, token, answer)
			}
		}
		found++
	}
	if found < 30 {
		t.Errorf("only %d procedures were found", found)
	}
	for _, c := range []struct{ token, path, want string }{
		{monitor, "/watch?prefix=a/", "403"}, {tenant, "/watch", "403"}, {tenant, "/watch?key=a", "403"}, {tenant, "/watch?prefix=a/", "200"},
		{monitor, "/metrics", "200"}, {monitor, "/", "200"}, {monitor, "/console/overview", "200"}, {"wrong", "/metrics", "401"},
	} {
		if got := g.first(c.token, c.path, "", false); !strings.HasPrefix(got, c.want) {
			t.Errorf("%s with %s: %.200q, want %s", c.path, c.token, got, c.want)
		}
	}
}

func TestTheClientKeepsToItsPrefixes(t *testing.T) {
	g := startGuarded(t)
	c, ctx := g.client(tenant), t.Context()
	mine, theirs := []byte("a/{t}"), []byte("b/{t}secret")
	for name, txn := range map[string]ops.Txn{
		"get":    {Ops: []ops.Op{{Kind: ops.Get, Key: mine}, {Kind: ops.Get, Key: theirs}}},
		"put":    {Ops: []ops.Op{{Kind: ops.Put, Key: mine}, {Kind: ops.Put, Key: theirs}}},
		"guard":  {Guards: []ops.Guard{{Key: theirs}}, Ops: []ops.Op{{Kind: ops.Put, Key: mine}}},
		"source": {Ops: []ops.Op{{Kind: ops.Copy, Key: mine, Value: theirs}}},
	} {
		if _, err := c.Do(ctx, txn); !errors.Is(err, client.ErrDenied) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := c.Get(ctx, mine); !errors.Is(err, ops.ErrNotFound) {
		t.Errorf("a refused transaction took effect: %v", err)
	}
	const denied = -1
	for bounds, want := range map[[3]string]int{
		{"a/", "", ""}: 2, {"", "a/", "a0"}: 2, {"a", "a/2", "a/9"}: 1, {"a/", "", "z"}: 2, {"\xff\x00", "", ""}: 1, {"a/", "b", ""}: 0,
		{"", "", ""}: denied, {"a", "", ""}: denied, {"", "a/", ""}: denied, {"", "a/", "a0\x00"}: denied, {"", "a", "a/9"}: denied,
		{"", "a/", "\xff\x00z"}: denied, {"", "\xff\x00", ""}: denied,
	} {
		r := ops.Range{Prefix: []byte(bounds[0]), From: []byte(bounds[1]), End: []byte(bounds[2])}
		n, countErr := c.Count(ctx, r)
		page, scanErr := c.Scan(ctx, r.Scan())
		if want != denied && (cmp.Or(countErr, scanErr) != nil || int(n) != want || len(page.Entries) != want || len(page.Next) > 0) {
			t.Errorf("%q: %d keys (%v) and the page %q (%v), want %d", bounds, n, countErr, fmt.Sprint(page), scanErr, want)
		} else if want == denied && (!errors.Is(countErr, client.ErrDenied) || !errors.Is(scanErr, client.ErrDenied)) {
			t.Errorf("%q: %v, %v", bounds, countErr, scanErr)
		}
	}
	if _, err := c.DeleteRange(ctx, ops.Range{Prefix: []byte("a")}); !errors.Is(err, client.ErrDenied) {
		t.Errorf("deleting too wide a range: %v", err)
	}
	if n, err := c.DeleteRange(ctx, ops.Range{Prefix: []byte("a/")}); n != 2 || err != nil {
		t.Errorf("deleted %d keys: %v", n, err)
	}
	if n, err := g.client(owner).Count(ctx, ops.Range{}); n != 4 || err != nil {
		t.Errorf("%d keys are left: %v", n, err)
	}
}

func TestAWatchEndsWithItsPrefix(t *testing.T) {
	g := startGuarded(t)
	c, ctx := g.client(tenant), t.Context()
	if _, err := c.Watch(ctx, ops.WatchRequest{Key: []byte("a")}); !errors.Is(err, client.ErrDenied) {
		t.Fatalf("too wide a watch: %v", err)
	}
	w, err := c.Watch(ctx, ops.WatchRequest{Key: []byte("a/")})
	g.check(err)
	defer w.Close()
	plain := g.send(tenant, "/watch?prefix=a/", "", false)
	defer plain.Body.Close()
	g.limitTenant("prefix=c/")
	_, err = g.client(owner).Put(ctx, []byte("a/late"), nil)
	g.check(err)
	for e, err := range w.Events(ctx) {
		if !errors.Is(err, client.ErrDenied) {
			t.Fatalf("got %+v, %v", e, err)
		}
	}
	if text, err := io.ReadAll(plain.Body); err != nil || !bytes.Contains(text, []byte("access denied")) || bytes.Contains(text, []byte("a/late")) {
		t.Errorf("%s%v", text, err)
	}
}

func TestATenantCannotReplayAnothersRequest(t *testing.T) {
	g := startGuarded(t)
	increment := func(token, key string, by int, want string) {
		t.Helper()
		body := fmt.Sprintf(`{"key":%q,"by":%d,"id":{"client":1,"seq":1}}`, base64.StdEncoding.EncodeToString([]byte(key)), by)
		if got := strings.ReplaceAll(g.all(token, "/rafthost.v1.KVService/Increment", body), " ", ""); !strings.Contains(got, `"value":"`+want+`"`) {
			t.Errorf("%s: got %s, want %s", key, got, want)
		}
	}
	increment(owner, "b/{t}secret", 41, "42")
	increment(tenant, "a/{t}", 7, "7")
	increment(tenant, "a/{t}", 7, "7") // its own retry counts once
}

// redis connects with a token. Its function sends a command, unless that is empty, and requires
// the reply's lines, of which it leaves out the lengths of strings. A line need only begin as wanted.
func (g *guarded) redis(token string) func(command string, want ...string) {
	conn, err := net.Dial("tcp", g.Cluster().Hosts()[0].Labels[redis.Label])
	g.check(err)
	g.Cleanup(func() { conn.Close() })
	g.check(conn.SetDeadline(time.Now().Add(time.Minute)))
	in := bufio.NewReader(conn)
	do := func(command string, want ...string) {
		g.Helper()
		if command != "" {
			fmt.Fprint(conn, command, "\r\n")
		}
		for len(want) > 0 {
			line, err := in.ReadString('\n')
			if strings.HasPrefix(line, "$") {
				continue
			} else if !strings.HasPrefix(line, want[0]) {
				g.Fatalf("%s: got %q (%v), want %q", command, line, err, want[0])
			}
			want = want[1:]
		}
	}
	do("AUTH "+token, "+OK")
	return do
}

func TestRedisKeepsToPrefixes(t *testing.T) {
	g := startGuarded(t)
	do := g.redis(tenant)
	do("SET a/{t} b/{t}secret", "+OK")
	do("MSET a/{t} 1 a/{t}2 2", "+OK")
	for _, command := range []string{
		"GET a", "MGET a/{t} b/{t}secret", "MSET a/{t} 1 b/{t}secret 2", "COPY b/{t}secret a/{t}", "COPY a/{t} b/{t}x", "RENAME b/{t}secret a/{t}",
		"RENAME a/{t} b/{t}x", "LCS a/{t} b/{t}secret", "WATCH b/{t}secret", "DEL a/{t} b/{t}secret", "RANDOMKEY", "DBSIZE", "FLUSHALL", "FLUSHDB",
	} {
		do(command, "-NOPERM")
	}
	do("DEL a/{t} a/{t}2 a/{t}3", ":2")
	do("KEYS *", "*3", "a/", "a/", "\xff\x00k")
	do("KEYS *1", "*1", "a/1")
	do("KEYS b*", "*0")
	do("SCAN 0 MATCH a* COUNT 1000", "*2", "0", "*2", "a/", "a/")

	watcher := g.redis(tenant)
	watcher("PSUBSCRIBE __keyevent*", "*3", "psubscribe", "__keyevent*", ":1")
	all := g.redis(owner)
	all("SET b/{t}secret 2", "+OK")
	all("SET a/{t} 2", "+OK")
	watcher("", "*4", "pmessage", "__keyevent*", "__keyevent@0__:set", "a/{t}")

	do("MULTI", "+OK")
	do("GET a/1", "+QUEUED")
	g.limitTenant("prefix=c/")
	do("EXEC", "-NOPERM")
	all("SET a/{t} 3", "+OK")
	watcher("", "-NOAUTH")

	do = g.redis(monitor)
	do("PING", "+PONG")
	do("CLUSTER KEYSLOT a", ":")
	for _, command := range []string{"GET a/1", "KEYS *", "SCAN 0", "DBSIZE", "RANDOMKEY", "PSUBSCRIBE *", "MULTI"} {
		do(command, "-NOPERM")
	}
}

func TestActionsAndRefusalsAreAudited(t *testing.T) {
	g := startGuarded(t)
	g.all(owner, "/rafthost.v1.ClusterService/DrainHost", `{"host":"nobody\nelse"}`)
	g.all(tenant, "/rafthost.v1.ClusterService/SetBalance", "{}")
	do := g.redis(owner)
	do("FLUSHALL", "+OK")
	do("AUTH guess-0123456789", "-WRONGPASS")
	log := g.logged()
	for _, want := range []string{
		`"audit: action" host=a action=/rafthost.v1.ClusterService/DrainHost token=alice from=127.0.0.1:`, `nobody\\nelse`,
		`"audit: action failed" host=a action=/rafthost.v1.ClusterService/DrainHost token=alice`,
		`"audit: refused" host=a action=/rafthost.v1.ClusterService/SetBalance token=shop`,
		`"audit: action" host=a action="redis flushall" token=alice`,
		`"audit: refused" host=a action="redis auth" token=""`,
	} {
		if !strings.Contains(log, want) {
			t.Errorf("the log lacks %s:\n%s", want, log)
		}
	}
	if strings.Contains(log, "0123456789") {
		t.Errorf("the log has a token:\n%s", log)
	}
}

func TestAMonitorSeesHealthSizesAndCredentials(t *testing.T) {
	g := startGuarded(t)
	run := func(want string, args ...string) string {
		t.Helper()
		var out strings.Builder
		if commands.Run(t.Context(), "raft-host", append(args, "--endpoints", g.APIAddr(), "--token", monitor), &out, &out) != 0 || !strings.Contains(out.String(), want) {
			t.Fatalf("%q: %s", args, &out)
		}
		return out.String()
	}
	run("2 of 2 shards", "status")
	run("whole and caught up", "wait")
	run(`"bytes": `, "shard", "list", "--json")
	fingerprint := strings.Fields(strings.Split(run("KEYS", "host", "credentials"), "\n")[1])[1]
	if metrics := g.all(monitor, "/metrics", ""); !strings.Contains(metrics, `raft_host_cluster_key_loaded{fingerprint="`+fingerprint) {
		t.Errorf("the metrics lack the key %s:\n%s", fingerprint, metrics)
	}
	if log := g.logged(); strings.Contains(log, "audit") {
		t.Errorf("monitoring was audited:\n%s", log)
	}
	for service, want := range map[string]string{"": `"SERVING"`, "liveness": `"SERVING"`, "other": "not_found"} {
		if got := g.all("", "/grpc.health.v1.Health/Check", fmt.Sprintf(`{"service":%q}`, service)); !strings.Contains(got, want) {
			t.Errorf("the health of %q: %s", service, got)
		}
	}
	watch := g.send("", "/grpc.health.v1.Health/Watch", "{}", true)
	defer watch.Body.Close()
	g.check(g.Close())
	if text, _ := io.ReadAll(watch.Body); !bytes.Contains(text, []byte(`"SERVING"`)) || !bytes.Contains(text, []byte("NOT_SERVING")) {
		t.Errorf("a watch of a host that stopped got %q", text)
	}
}
