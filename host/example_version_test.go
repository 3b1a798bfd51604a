package host_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

type Bank struct{ Balance int }

// Apply charges a fee from version 2. The old rule stays, for the entries before that.
func (b *Bank) Apply(deposit int, at shard.Stamp) (balance int, err error) {
	if b.Balance += deposit; at.AppVersion >= 2 {
		b.Balance--
	}
	return b.Balance, nil
}

func (b *Bank) Query(struct{}) (int, error) { return b.Balance, nil }

func ExampleHost_AppVersion() {
	check := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	ctx, kind := context.Background(), shard.InMemory("bank", &Bank{})
	dir, err := os.MkdirTemp("", "host")
	check(err)
	defer os.RemoveAll(dir)
	start := func(version uint32) *host.Host {
		peers, err := memory.NewNetwork().Listen("a")
		check(err)
		h, err := host.Open(host.Config{
			Name: "a", Dir: dir, Transport: peers, Logger: slog.New(slog.DiscardHandler),
			Machines: map[string]shard.Factory{kind.Name(): kind.Open}, AppVersion: version,
		})
		check(err)
		check(h.Create(ctx, host.Spec{ID: 1, Kind: kind.Name()}))
		return h
	}
	deposit := func(h *host.Host) {
		balance, err := host.Bind(kind, h.Shard(1)).Write(ctx, 10)
		check(err)
		fmt.Println("version", h.AppVersion(), "balance", balance)
	}

	h := start(1)
	deposit(h)
	check(h.Close())

	h = start(2) // the new program, which can still be rolled back
	defer h.Close()
	deposit(h)
	check(h.FinishUpgrade(ctx))
	deposit(h)
	// Output:
	// version 1 balance 10
	// version 1 balance 20
	// version 2 balance 29
}
