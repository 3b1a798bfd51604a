// Lock is a lock service with fencing. A holder stalls, loses the lock, and
// carries on as if it had not. The outside resource turns it away by its token.
//
//	go run ./examples/lock
package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/loopback"
	"github.com/rafthost/raft-host/shard"
)

const printerLock shard.ID = 1

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	cluster, err := loopback.Open(3, machines)
	if err != nil {
		return err
	}
	defer cluster.Close()
	if err := cluster.Hosts[0].Create(ctx, host.Spec{ID: printerLock, Kind: lockKind.Name()}); err != nil {
		return err
	}

	var resource printer
	var holders []holder
	for i, name := range []string{"alice", "bob"} {
		h := cluster.Hosts[i]
		// An election would do the same, were the holder to stall or be cut off.
		if err := h.Shard(printerLock).TransferLeadership(ctx, h.ID()); err != nil {
			return err
		}
		_, me, err := acquire(ctx, h.Shard(printerLock), name)
		if err != nil {
			return err
		}
		if err := resource.print(me.Token, name+"'s page"); err != nil {
			return err
		}
		fmt.Println(name, "takes the lock and prints")
		holders = append(holders, me)
	}
	fmt.Println("alice prints again:", resource.print(holders[0].Token, "alice's late page"))

	now, err := host.Bind(lockKind, cluster.Hosts[2].Shard(printerLock)).Read(ctx, struct{}{})
	if err != nil {
		return err
	}
	fmt.Printf("%s has the lock, and the printer has %q\n", now.Name, resource.pages)
	return nil
}
