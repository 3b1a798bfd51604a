package admin_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"testing"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

type word struct{ Text string }

func (w *word) Apply(text string, _ shard.Stamp) (string, error) { return "", shard.Rejection(text) }
func (w *word) Query(struct{}) (string, error)                   { return w.Text, nil }

var words = shard.InMemory("word", &word{})

func oneHost(t *testing.T) cluster.Config {
	peers, err := memory.NewNetwork().Listen("a")
	if err != nil {
		t.Fatal(err)
	}
	return cluster.Config{
		Host:  host.Config{Name: "a", Dir: t.TempDir(), Transport: peers, Logger: slog.New(slog.DiscardHandler)},
		Named: map[string]shard.Factory{words.Name(): words.Open},
	}
}

func TestRunEndsWithItsStorage(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	storage, fail := context.WithCancel(context.Background())
	defer fail()
	err := admin.Run(ctx, oneHost(t), admin.Config{Addr: "127.0.0.1:0", Storage: storage}, func(*cluster.Cluster) http.Handler {
		fail()
		return nil
	})
	if !errors.Is(err, storage.Err()) {
		t.Errorf("got %v, want the storage's error", err)
	}
}

func TestHTTPStatusOfEachOutcome(t *testing.T) {
	c, err := cluster.Open(oneHost(t))
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	names := cluster.BindNames(words, c)
	expect := func(want int) func(string, error) {
		return func(_ string, err error) {
			t.Helper()
			if got := admin.HTTPStatus(err); got != want {
				t.Errorf("%v: got %d, want %d", err, got, want)
			}
		}
	}
	expect(200)("", nil)
	expect(400)(names.Write(t.Context(), "", "no"))
	expect(404)(names.Read(t.Context(), "x", struct{}{}))
	expect(409)(names.Write(t.Context(), "x", "no"))
	expect(413)(names.Write(t.Context(), "x", string(make([]byte, shard.MaxCommandBytes+1))))
	expect(500)("", shard.ErrQuery)
	expect(503)("", shard.ErrNoQuorum)
	expect(504)("", fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, cluster.ErrNoName))
}
