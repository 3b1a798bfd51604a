package mesh

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
)

func TestJoinMoveAndExpelOverQUICAndRealDisk(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	w := &world{T: t}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	key, err := identity.FromKey(identity.GenerateKey())
	w.must(err)
	start := func(cfg Config) *Mesh {
		cfg.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
		cfg.Transport, err = quic.Listen("127.0.0.1:0", key)
		w.must(err)
		m, err := Open(cfg)
		w.must(err)
		m.Handle("echo", echo)
		m.Start(&recorder{t: t, mesh: m, queues: map[shard.HostID]*[3]queue{}})
		w.must(m.Ready(ctx))
		return m
	}
	call := func(from, to *Mesh) {
		t.Helper()
		got, err := from.Call(ctx, to.ID(), "echo", noise(1<<20))
		if err != nil || string(got) != string(noise(1<<20)) {
			t.Fatalf("got %d bytes, %v", len(got), err)
		}
	}
	a := start(Config{Name: "a", Dir: t.TempDir()})
	defer func() { w.must(a.Close()) }()
	cfg := Config{Name: "b", Dir: t.TempDir(), Join: []string{a.Members()[0].Addr}}
	b := start(cfg)
	call(a, b)
	w.must(b.Close())

	b = start(cfg) // on another port
	defer func() { w.must(b.Close()) }()
	call(b, a)
	call(a, b)

	w.must(a.Expel(b.ID()))
	select {
	case err := <-b.Failed():
		if !errors.Is(err, ErrRefused) {
			t.Fatal(err)
		}
	case <-ctx.Done():
		t.Fatal("b never learned that it was expelled")
	}
}
