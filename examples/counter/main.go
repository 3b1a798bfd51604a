// Counter replicates a number on three hosts, over QUIC.
package main

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/loopback"
	"github.com/rafthost/raft-host/shard"
)

type counter struct{ N int }

func (c *counter) Apply(add int, _ shard.Stamp) (int, error) { c.N += add; return c.N, nil }
func (c *counter) Query(struct{}) (int, error)               { return c.N, nil }

func main() {
	ctx, kind := context.Background(), shard.InMemory("counter", &counter{})
	cluster, err := loopback.Open(3, map[string]shard.Factory{"counter": kind.Open})
	check(err)
	defer cluster.Close()
	check(cluster.Hosts[0].Create(ctx, host.Spec{ID: 1, Kind: "counter"}))

	for _, h := range cluster.Hosts { // any host takes a write, and it counts once
		n, err := host.Bind(kind, h.Shard(1)).Write(ctx, 1)
		check(err)
		fmt.Println("wrote", n)
	}
	n, err := host.Bind(kind, cluster.Hosts[0].Shard(1)).Read(ctx, struct{}{})
	check(err)
	fmt.Println("read", n)
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
