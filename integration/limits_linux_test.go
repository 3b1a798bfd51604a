package integration

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

func TestConnectionsPastTheLimitAreRefusedAndLeaveFilesForTheHost(t *testing.T) {
	t.Parallel()
	const files = 400
	c := harness.New(t, "tcp", "--shards", "1", "--raft-log-mib", "1")
	h := c.Add("a")
	args := slices.Concat([]string{"-c", fmt.Sprintf(`ulimit -n %d && exec "$@"`, files), "sh", harness.Command(t.Context()).Path},
		h.Args, []string{"--redis", h.Spare, "--bootstrap", "a=" + h.Peer})
	h.Process = harness.SpawnProgram(t, "host a", "sh", nil, args...)
	h.AwaitOutput(`"msg":"ready"`)

	var first []*respConn
	for _, front := range []struct {
		addr, ask, answer, refusal string
		limit                      int
	}{
		{h.Spare, "PING\r\n", "+PONG", "-ERR max number of clients reached", files / 2},
		{h.API, "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n", "200 OK", "limit of 100 API connections", files / 4},
	} {
		admitted := func() (*respConn, error) {
			conn := dialRESP(t, front.addr, nil)
			conn.raw(front.ask)
			if line, err := conn.in.ReadString('\n'); !strings.Contains(line, front.answer) {
				return nil, errors.Join(fmt.Errorf("got %q", line), err)
			}
			return conn, nil
		}
		conns := make([]*respConn, front.limit)
		for i := range conns {
			var err error
			if conns[i], err = admitted(); err != nil {
				t.Fatalf("connection %d to %s: %v", i+1, front.addr, err)
			}
		}
		for range files {
			conn := dialRESP(t, front.addr, nil)
			conn.raw("")
			if got, err := io.ReadAll(conn); err != nil || !strings.Contains(string(got), front.refusal) {
				t.Fatalf("past the limit: %q, %v", got, err)
			}
		}
		_ = conns[1].Close()
		harness.Eventually(t, func() error { _, err := admitted(); return err })
		first = append(first, conns[0])
	}
	for range 8 { // the log needs new segments
		first[0].expect("SET k " + strings.Repeat("v", 1<<20) + " => +OK")
	}
}

func TestListsOfKeysAreBounded(t *testing.T) {
	t.Parallel()
	c := redisCluster(t, []string{"a"}, "--shards", "1")
	kv := c.Client()
	fill := func(prefix string, keys, keyBytes, together int) {
		for first := 0; first < keys; first += together {
			var txn ops.Txn
			for i := range together {
				txn.Ops = append(txn.Ops, ops.Op{Kind: ops.Put, Key: fmt.Appendf(nil, "%s%0*d", prefix, keyBytes-len(prefix), first+i)})
			}
			if _, err := kv.Do(t.Context(), txn); err != nil {
				t.Fatal(err)
			}
		}
	}
	fill("{short}", ops.MaxPageEntries+1, 16, ops.MaxPageEntries+1)
	page, err := kv.Scan(t.Context(), ops.Scan{Limit: 2 * ops.MaxPageEntries})
	if len(page.Entries) != ops.MaxPageEntries || len(page.Next) == 0 {
		t.Errorf("a page of %d keys, then %q, %v", len(page.Entries), page.Next, err)
	}
	if !testing.Short() {
		fill("{long}", 64<<20/ops.MaxKeyBytes, ops.MaxKeyBytes, 256)
		dialRESP(t, c.Hosts[0].Spare, nil).expect("KEYS {long}* => -ERR the keys are over the limit of 64 MiB...")
	}
}

// Each way in asks for 2 GiB with a few bytes, and does not take delivery.
func TestSmallReadsOfALargeValueTakeBoundedMemory(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		t.Skip("it fills the host's budgets")
	}
	const reads, limitMiB = 256, 1536
	get := &pb.TxnRequest{Ops: []*pb.Op{{Kind: pb.Op_KIND_GET, Key: []byte("k")}}}
	for name, flood := range map[string]func(*testing.T, *harness.Host) (refused int){
		"pipeline": func(t *testing.T, h *harness.Host) (refused int) {
			stream, err := rpc.NewKVServiceClient(overGRPC(t, "http://"+h.API, "", nil)).Pipeline(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			defer stream.Close()
			calls := slices.Repeat([]*pb.Call{{Request: &pb.Call_Txn{Txn: get}}}, reads)
			if err := stream.Send(&pb.PipelineRequest{Calls: calls, TimeoutMillis: 60_000}); err != nil {
				t.Fatal(err)
			}
			harness.Eventually(t, func() error {
				time.Sleep(100 * time.Millisecond)
				if status, _ := fetch(t, nil, "http://"+h.API+rpc.KVServiceGetProcedure, `{"key":"aw=="}`); status != http.StatusTooManyRequests && h.PeakMiB() < limitMiB {
					// The host sheds the reads that have waited for a second, perhaps before its memory is full.
					if err := stream.Send(&pb.PipelineRequest{Calls: calls[:4], TimeoutMillis: 60_000}); err != nil {
						return err
					}
					return fmt.Errorf("one more read of the value got status %d", status)
				}
				return nil
			})
			return 1
		},
		"single calls": func(t *testing.T, h *harness.Host) (refused int) {
			conns := make([]*respConn, reads)
			for i := range conns {
				conns[i] = dialRESP(t, h.API, nil)
				conns[i].raw("POST " + rpc.KVServiceGetProcedure + " HTTP/1.1\r\nHost: localhost\r\nConnect-Timeout-Ms: 60000\r\n" +
					"Content-Type: application/proto\r\nContent-Length: 3\r\n\r\n\x0a\x01k")
			}
			return countRefusals(t, conns, "HTTP/1.1 200", "HTTP/1.1 429")
		},
		"Redis": func(t *testing.T, h *harness.Host) (refused int) {
			conns := make([]*respConn, reads/8)
			for i := range conns {
				conns[i] = dialRESP(t, h.Spare, nil)
				conns[i].raw(strings.Repeat("GET k\r\n", 8))
			}
			return countRefusals(t, conns, "$", "-ERR not executed")
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := redisCluster(t, []string{"a"}, "--shards", "1")
			kv := c.Client()
			if _, err := kv.Put(t.Context(), []byte("k"), make([]byte, ops.MaxValueBytes)); err != nil {
				t.Fatal(err)
			}
			var refused int
			t.Run("flood", func(t *testing.T) { refused = flood(t, c.Hosts[0]) })
			peak := c.Hosts[0].PeakMiB()
			if t.Logf("%d refusals, and a peak of %d MiB", refused, peak); peak == 0 || peak > limitMiB {
				t.Errorf("want a peak under %d MiB", limitMiB)
			}
			if entry, err := kv.Get(t.Context(), []byte("k")); len(entry.Value) != ops.MaxValueBytes {
				t.Errorf("once those clients have gone: %d bytes, %v", len(entry.Value), err)
			}
		})
	}
}

// countRefusals reads only the first line of each connection's answer.
func countRefusals(t *testing.T, conns []*respConn, success, refusal string) (refused int) {
	for _, conn := range conns {
		line, err := bufio.NewReaderSize(conn, 128).ReadString('\n')
		if strings.HasPrefix(line, refusal) {
			refused++
		} else if !strings.HasPrefix(line, success) {
			t.Errorf("got %q, %v", line, err)
		}
	}
	return refused
}

// So many pipelines wait that their messages take their turns whole.
func TestEveryWriteOfACrowdOfPipelinesCountsOnce(t *testing.T) {
	t.Parallel()
	const clients, callers, rounds = 96, 4, 3
	c := harness.New(t, "tcp", "--shards", "4")
	c.Found("a")
	value := make([]byte, 128<<10)
	var crowd sync.WaitGroup
	for range clients {
		kv := c.Client()
		for caller := range callers {
			crowd.Go(func() {
				for range rounds {
					_, err := kv.Do(t.Context(), ops.Txn{Ops: []ops.Op{
						{Kind: ops.Put, Key: fmt.Appendf(nil, "{%d}value", caller), Value: value},
						{Kind: ops.Append, Key: fmt.Appendf(nil, "{%d}tally", caller), Value: []byte("x")},
					}})
					if err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	crowd.Wait()
	for caller := range callers {
		if got := c.Must("get", fmt.Sprintf("{%d}tally", caller)); len(got) != clients*rounds {
			t.Errorf("tally %d counts %d writes of %d", caller, len(got), clients*rounds)
		}
	}
}
