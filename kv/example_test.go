package kv_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/transport/memory"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	dir, err := os.MkdirTemp("", "kv")
	check(err)
	defer os.RemoveAll(dir)
	db, err := kv.OpenDB(filepath.Join(dir, "store"), kv.Config{})
	check(err)
	defer db.Close()
	space, err := db.Space(4)
	check(err)
	peers, err := memory.NewNetwork().Listen("only")
	check(err)
	c, err := cluster.Open(cluster.Config{
		Host:   host.Config{Name: "only", Dir: dir, Transport: peers, Logger: slog.New(slog.DiscardHandler)},
		Spaces: []cluster.Space{space},
	})
	check(err)
	defer c.Close()
	store := kv.NewStore(c, db)
	defer store.Close()

	ctx, key := context.Background(), []byte("colour")
	version, err := store.Put(ctx, key, []byte("red"))
	check(err)
	swap := ops.Txn{
		Guards: []ops.Guard{{Key: key, Test: ops.HasVersion, N: version}},
		Ops:    []ops.Op{{Kind: ops.Put, Key: key, Value: []byte("blue")}},
	}
	for range 2 {
		_, err = store.Do(ctx, swap)
		fmt.Println(err)
	}
	// Output:
	// <nil>
	// condition failed: the key is at version 2
}
