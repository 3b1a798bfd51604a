package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
	"github.com/rafthost/raft-host/statedb"
	"github.com/rafthost/raft-host/statedb/statedbtest"
)

func TestBookKeepsTheContract(t *testing.T) {
	kind := newKind(nil)
	open := func(db *statedb.DB) (shard.StateMachine, error) { return newKind(db).Open(shard.Info{ID: 1}) }
	account := func(r *rand.Rand) string { return fmt.Sprint(r.IntN(3)) }
	err := statedbtest.Check(open, shardtest.Config{
		Command: func(r *rand.Rand) ([]byte, error) {
			op := []string{debit, credit, refuse}[r.IntN(3)]
			return kind.EncodeCommand(step{op, transfer{fmt.Sprint(r.IntN(10)), account(r), account(r), 1 + r.Int64N(3)}})
		},
		Query: func(r *rand.Rand) ([]byte, error) {
			return kind.EncodeQuery(question{Account: account(r)[:r.IntN(2)]})
		},
	})
	if err != nil {
		t.Fatal(err)
	}
}

// call sends a POST, or with no body a GET. It retries as a client should.
func call(t *testing.T, url, body string) string {
	t.Helper()
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	for tries := 1; ; tries++ {
		request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		text, err := io.ReadAll(response.Body)
		if response.Body.Close(); err != nil {
			t.Fatal(err)
		}
		if response.StatusCode != http.StatusServiceUnavailable || tries == 6 {
			return fmt.Sprint(response.StatusCode, " ", string(text))
		}
	}
}

func expect(t *testing.T, url, body, want string) {
	t.Helper()
	if got := call(t, url, body); !strings.HasPrefix(got, want) {
		t.Fatalf("%s %s gave %q, want %q", url, body, got, want)
	}
}

func TestR13RetriedTransfersCountOnceAcrossACrashAndAMove(t *testing.T) {
	banks, urls := map[string]*bank{}, map[string]string{}
	c := hosttest.New(t, hosttest.Config{
		Configure: func(config *host.Config) { config.ElectionTimeout = 300 * time.Millisecond },
		Open: func(config host.Config) (*host.Host, io.Closer, error) {
			b, err := openBank(config)
			if err != nil {
				return nil, nil, err
			}
			server := httptest.NewServer(b.handler())
			t.Cleanup(server.Close)
			banks[config.Name], urls[config.Name] = b, server.URL
			return b.cluster.Host(), b, nil
		},
	})
	const (
		deposit = `{"id":"1","to":"alice","amount":100}`
		whole   = `{"id":"2","from":"alice","to":"zoe","amount":30}`
		last    = `{"id":"3","from":"alice","to":"zoe","amount":5}`
		refused = `{"id":"4","from":"zoe","to":"alice","amount":31}`
	)
	retryAll := func(name string) {
		t.Helper()
		for _, body := range []string{deposit, whole, last} {
			expect(t, urls[name]+"/transfers", body, "200")
		}
		expect(t, urls[name]+"/transfers", refused, "409 insufficient funds")
		expect(t, urls[name]+"/accounts/alice", "", "200 65\n")
		expect(t, urls[name]+"/accounts/zoe", "", "200 35\n")
		expect(t, urls[name]+"/total", "", "200 100\n")
	}
	expect(t, urls["a"]+"/transfers", deposit, "200")
	expect(t, urls["b"]+"/transfers", whole, "200")
	expect(t, urls["c"]+"/transfers", refused, "409")

	// The host dies as soon as it has answered, when the shards may not have heard the outcome.
	leader := c.Leader(1)
	if err := banks[leader].transfer(t.Context(), transfer{"3", "alice", "zoe", 5}); err != nil {
		t.Fatal(err)
	}
	c.Crash(leader)
	survivor := c.Leader(1)
	expect(t, urls[survivor]+"/accounts/zoe", "", "200 35\n")
	retryAll(survivor)
	c.Restart(leader)

	if _, err := banks[survivor].cluster.Keys(kindName).Split(t.Context(), "b"); err != nil {
		t.Fatal(err)
	}
	c.Add("d")
	c.Add("e")
	for _, account := range []string{"alice", "zoe"} {
		expect(t, urls["e"]+"/accounts/"+account+"/move", `["c","d","e"]`, "200")
	}
	retryAll("d")

	for _, name := range c.Names() {
		c.Crash(name)
	}
	for _, name := range c.Names() {
		c.Restart(name)
	}
	retryAll("a")
	expect(t, urls["a"]+"/transfers", `{"id":"2","from":"alice","to":"zoe","amount":1}`, "409 the id was used")
	for _, body := range []string{`{"id":"5","to":"a/b","amount":1}`, `{"id":"5","to":"a","amount":-1}`, `{"id":"5","form":"a","to":"b","amount":1}`, `{`} {
		expect(t, urls["a"]+"/transfers", body, "400")
	}
}

func TestSuggestedCommandsWork(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	output, out := io.Pipe()
	done := make(chan error, 1)
	go func() {
		defer out.Close()
		done <- run(ctx, "", 0, out)
	}()
	defer func() {
		if stop(); output.Close() == nil {
			if err := <-done; err != nil {
				t.Error(err)
			}
		}
	}()
	lines := bufio.NewScanner(output)
	lines.Scan()
	for _, want := range []string{"200", "200", "200", "200", "200 70\n", "200 100\n"} {
		if !lines.Scan() {
			t.Fatal("too few commands were suggested")
		}
		url, body, _ := strings.Cut(strings.TrimPrefix(lines.Text(), "  curl "), " -d ")
		expect(t, url, strings.Trim(body, "'"), want)
	}
}
