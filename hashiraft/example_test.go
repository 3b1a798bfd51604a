package hashiraft_test

import (
	"context"
	"fmt"
	"log"

	"github.com/hashicorp/raft"

	"github.com/rafthost/raft-host/hashiraft"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/loopback"
	"github.com/rafthost/raft-host/shard"
)

func openStore(shard.Info) (*Store, error) { return NewStore(), nil }

var kind = hashiraft.NewKind("store", openStore, hashiraft.As[uint64], (*Store).Get)

func rename(ctx context.Context, h *host.Host, name string) error {
	store := host.Bind(kind, h.Shard(1))
	item, err := store.Read(ctx, "name") // in place of Barrier and a read of the FSM
	if err != nil {
		return err
	}
	_, err = store.Write(ctx, Set{Key: "name", Value: name, IfIndex: item.ModifyIndex}.Encode()) // in place of Apply
	return err
}

func migrate(ctx context.Context, h *host.Host, snapshots raft.SnapshotStore, logs raft.LogStore) error {
	return hashiraft.Import(ctx, h, host.Spec{ID: 1, Kind: kind.Name()}, snapshots, logs)
}

func Example() {
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	ctx := context.Background()
	cluster, err := loopback.Open(3, map[string]shard.Factory{kind.Name(): kind.Open})
	check(err)
	defer cluster.Close()
	check(cluster.Hosts[0].Create(ctx, host.Spec{ID: 1, Kind: kind.Name()}))

	store := host.Bind(kind, cluster.Hosts[1].Shard(1))
	_, err = store.Write(ctx, Set{Key: "name", Value: "ann"}.Encode())
	check(err)
	check(rename(ctx, cluster.Hosts[2], "bob"))
	item, err := store.Read(ctx, "name")
	check(err)
	fmt.Println(item.Value)
	// Output: bob
}
