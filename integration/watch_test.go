package integration

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	t.Cleanup(cancel)
	return ctx
}

type watchLine struct{ Type, Key, Value, Cursor, Error string }

// awaitLines waits until a watch has printed just the given events, and returns its lines.
func awaitLines(t *testing.T, p *harness.Process, want ...string) (lines []watchLine) {
	t.Helper()
	harness.Eventually(t, func() error {
		var got []string
		lines = nil
		for text := range strings.Lines(p.Output()) {
			if strings.HasSuffix(text, "}\n") {
				l := decode[watchLine](t, text)
				lines, got = append(lines, l), append(got, strings.TrimSpace(l.Type+" "+l.Key+" "+l.Value))
			}
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("the watch has printed %q, not %q", got, want)
		}
		return nil
	})
	return lines
}

// stream returns the status of a GET, and what reads up to its next line with a prefix.
func stream(t *testing.T, url string, header ...string) (status int, next func(prefix string) string) {
	t.Helper()
	req, err := http.NewRequestWithContext(patient(t), http.MethodGet, url, nil)
	check(t, err)
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	res, err := http.DefaultClient.Do(req)
	check(t, err)
	t.Cleanup(func() { _ = res.Body.Close() })
	lines := bufio.NewScanner(res.Body)
	return res.StatusCode, func(prefix string) string {
		t.Helper()
		for lines.Scan() {
			if rest, ok := strings.CutPrefix(lines.Text(), prefix); ok {
				return rest
			}
		}
		t.Fatalf("%s has ended: %v", url, lines.Err())
		return ""
	}
}

func TestWatchCommandOutlastsHosts(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "3", "--election-timeout", "300ms")
	c.Found("a", "b", "c")
	c.Must("put", "k/old", "0")
	watch := harness.Spawn(t, "watch", c.CommandEnv(), "watch", "k/", "--initial", "--endpoints", c.Hosts[0].API)
	want := []string{"ready", "put k/old 0"}
	awaitLines(t, watch, want...)
	c.Must("put", "other", "x")
	c.Must("put", "k/brief", "1", "--ttl", "10ms")
	want = append(want, "put k/brief 1", "expire k/brief")
	awaitLines(t, watch, want...)
	c.Hosts[0].Kill()
	c.Must("del", "k/old")
	want = append(want, "delete k/old")
	awaitLines(t, watch, want...)
	c.Hosts[1].Kill()
	c.Hosts[2].Kill()
	c.Start(c.Hosts...)
	c.Must("put", "k/old", "2")
	lines := awaitLines(t, watch, append(want, "put k/old 2")...)
	watch.Stop()

	shell{t, c.CommandEnv()}.ends(1, "other keys", "", "watch", "j/", "--from", lines[3].Cursor)
	var resumed *harness.Process
	harness.Eventually(t, func() error {
		// A stall can outlast this watch's timeout, but nothing may end it sooner.
		began := time.Now()
		resumed = harness.Spawn(t, "watch", c.CommandEnv(), "watch", "k/", "--from", lines[3].Cursor, "--timeout", "2s")
		harness.Eventually(t, func() error {
			if resumed.Running() && strings.Count(resumed.Output(), "}\n") < 3 {
				return fmt.Errorf("the watch has printed only %q", resumed.Output())
			}
			return nil
		})
		if !resumed.Running() && time.Since(began) >= 2*time.Second {
			return fmt.Errorf("the watch ended: %s", resumed.Output())
		}
		return nil
	})
	awaitLines(t, resumed, "ready", "delete k/old", "put k/old 2")
	c.Hosts[1].Kill()
	c.Hosts[2].Kill()
	if status := resumed.Wait(); status != 1 {
		t.Errorf("with no quorum, the watch ended with status %d: %s", status, resumed.Output())
	}
}

func TestWatchOverHTTPAndRedisEndsWithItsToken(t *testing.T) {
	t.Parallel()
	const reader, writer = "reader-0123456789abcdef", "writer-0123456789abcdef"
	tokens := filepath.Join(t.TempDir(), "tokens")
	check(t, os.WriteFile(tokens, []byte("read "+reader+"\nadmin "+writer), 0o600))
	h := redisCluster(t, []string{"a"}, "--shards", "2", "--api-tokens", tokens).Hosts[0]
	ctx, url, bearer := patient(t), "http://"+h.API+"/watch?", "Bearer "+reader
	for _, query := range []string{"from=nonsense", "key=a&prefix=b", "initial=maybe", "prefx=a"} {
		if status, _ := stream(t, url+query, "Authorization", bearer); status != http.StatusBadRequest {
			t.Errorf("%s gives status %d", query, status)
		}
	}
	_, lines := stream(t, url+"key=k", "Authorization", bearer)
	ready := decode[watchLine](t, lines(""))
	kv, err := client.New(client.Config{Endpoints: []string{h.API}, Token: reader})
	check(t, err)
	defer kv.Close()
	w, err := kv.Watch(ctx, ops.WatchRequest{Key: []byte("nothing")})
	check(t, err)
	pool, err := remote.NewPool([]string{h.API}, reader, nil)
	check(t, err)
	defer pool.Close()
	plain, err := rafthostv1connect.NewWatchServiceClient(pool.Client(h.API)).Watch(ctx, &pb.WatchRequest{})
	check(t, err)
	_, err = plain.Receive()
	check(t, err)

	writes, subscriber := dialRESP(t, h.Spare, nil), dialRESP(t, h.Spare, nil)
	writes.expect("AUTH "+writer+" => +OK", "CONFIG SET notify-keyspace-events KEA => +OK")
	subscriber.expect("AUTH "+reader+" => +OK", "SUBSCRIBE __keyspace@0__:k => [$subscribe $__keyspace@0__:k :1]",
		"PSUBSCRIBE __keyevent@*:exp* => [$psubscribe $__keyevent@*:exp* :2]", "GET k => -ERR Can't execute 'get'...", "PING => [$pong $]")
	writes.expect("SET k v PX 10 => +OK")
	for _, want := range []string{
		"[$message $__keyspace@0__:k $set]", "[$message $__keyspace@0__:k $expire]", "[$pmessage $__keyevent@*:exp* $__keyevent@0__:expire $k]",
		"[$message $__keyspace@0__:k $expired]", "[$pmessage $__keyevent@*:exp* $__keyevent@0__:expired $k]",
	} {
		if got := subscriber.receive().String(); got != want {
			t.Fatalf("got %s, not %s", got, want)
		}
	}
	subscriber.expect("UNSUBSCRIBE => [$unsubscribe $__keyspace@0__:k :1]", "PUNSUBSCRIBE => [$punsubscribe $__keyevent@*:exp* :0]", "GET k => nil",
		"SUBSCRIBE news => [$subscribe $news :1]")
	var res *pb.WatchResponse
	for len(res.GetEvents()) == 0 {
		res, err = plain.Receive()
		check(t, err)
	}
	if string(res.GetEvents()[0].GetValue()) != "v" {
		t.Errorf("WatchService/Watch gives %v", res)
	}
	_, browser := stream(t, url+"key=k", "Authorization", bearer, "Accept", "text/event-stream", "Last-Event-Id", ready.Cursor)
	browser("data: ")
	if put, again := decode[watchLine](t, lines("")), decode[watchLine](t, browser("data: ")); put.Value != "v" || put != again {
		t.Errorf("curl gets %+v, and a browser %+v", put, again)
	}

	check(t, os.WriteFile(tokens, []byte("admin "+writer), 0o600))
	if got := lines(`{"type":"error"`); !strings.Contains(got, "denied") {
		t.Errorf("the stream ends with %s", got)
	}
	for _, err = range w.Events(ctx) {
	}
	if got := subscriber.receive(); !errors.Is(err, client.ErrDenied) || !strings.HasPrefix(got.text, "NOAUTH") {
		t.Errorf("with a revoked token, the client gets %v, and Redis %v", err, got)
	}
}

func TestWatchThatIsNotReadHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "1", "--watch-history-mib", "12")
	c.Found("a")
	ctx, kv, value := patient(t), c.Client(), make([]byte, 256<<10)
	var watches [3]*client.Watch
	for i := range watches {
		var err error
		watches[i], err = kv.Watch(ctx, ops.WatchRequest{})
		check(t, err)
	}
	read := func(w *client.Watch, from, to int) error {
		for e, err := range w.Events(ctx) {
			if err != nil || string(e.Key) != fmt.Sprint(from) {
				return errors.Join(err, fmt.Errorf("got %q in place of %d", e.Key, from))
			} else if from++; from == to {
				break
			}
		}
		return nil
	}
	for i := range 100 {
		_, err := kv.Put(ctx, fmt.Append(nil, i), value)
		check(t, errors.Join(err, read(watches[0], i, i+1)))
		if i == 39 { // past what a client holds, and within the history
			check(t, read(watches[1], 0, 40))
		}
	}
	if err := read(watches[2], 0, 100); !errors.Is(err, feed.ErrCursorLost) {
		t.Errorf("a watch that is 25 MiB behind gives %v", err)
	}
}

func TestLocksAreServedInTurn(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "2")
	c.Found("a")
	ctx, kv := patient(t), c.Client()
	queue, err := kv.Watch(ctx, ops.WatchRequest{Key: []byte("lock/")})
	check(t, err)
	awaitEvent := func(want ops.EventType) {
		t.Helper()
		for e, err := range queue.Events(ctx) {
			if err != nil || e.Type != want {
				t.Fatalf("got %v and %v, not %v", e.Type, err, want)
			}
			return
		}
	}
	dying := c.Client()
	// Each renewal has over half of this time to succeed, which outlasts a stall of a busy machine.
	first, err := dying.Campaign(ctx, "{job}", []byte("first"), 9*time.Second)
	check(t, err)
	awaitEvent(ops.EventPut)
	entry, err := kv.Get(ctx, first.Key())
	check(t, err)
	harness.Eventually(t, func() error {
		if now, err := kv.Get(ctx, first.Key()); err != nil || now.Expires == entry.Expires || now.Version != first.Token() {
			return fmt.Errorf("the key was %+v, and is %+v (%w)", entry, now, err)
		}
		return nil
	})

	guarded := func(l *client.Lease) (int64, error) {
		outcome, err := kv.Do(ctx, ops.Txn{Guards: []ops.Guard{l.Guard()}, Ops: []ops.Op{{Kind: ops.Increment, Key: []byte("{job}turns"), N: 1}}})
		if err != nil {
			return 0, err
		}
		return outcome.Results[0].N, nil
	}
	var waiters sync.WaitGroup
	for i := range int64(5) {
		waiters.Go(func() {
			l, err := kv.Lock(ctx, "{job}", time.Minute)
			if err != nil {
				t.Error(err)
			} else if turn, err := guarded(l); turn != i+1 || l.Token() <= first.Token() || l.Release(ctx) != nil {
				t.Errorf("waiter %d had turn %d and token %d: %v", i+1, turn, l.Token(), err)
			}
		})
		awaitEvent(ops.EventPut) // so a renewal has none
	}
	for leader, err := range kv.Leaders(ctx, "{job}") {
		if check(t, err); leader.Version == 0 {
			break
		} else if string(leader.Value) == "first" {
			check(t, dying.Close())
		}
	}
	waiters.Wait()
	awaitEvent(ops.EventExpire)
	if _, err := guarded(first); !errors.Is(err, ops.ErrGuard) || first.Context().Err() == nil {
		t.Errorf("a transaction of the dead holder gave %v", err)
	}

	sh := shell{t, c.CommandEnv()}
	sh.ends(7, "token ", "", "lock", "cli", "--", "sh", "-c", `[ "$FENCING_TOKEN" -gt 0 ] && echo token $FENCING_TOKEN; exit 7`)
	sh.ends(2, "then --", "", "lock", "cli", "true")
	holder := harness.Spawn(t, "lock", c.CommandEnv(), "lock", "cli", "--ttl", "3s", "--", "sh", "-c", "trap '' TERM; echo held; sleep 600")
	holder.AwaitOutput("held")
	c.Must("del", "--prefix", "lock/")
	if status := holder.Wait(); status != 1 || !strings.Contains(holder.Output(), "lock was lost") {
		t.Errorf("a holder that lost its lock ended with %d: %s", status, holder.Output())
	}
}
