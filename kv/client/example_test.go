package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

// This example needs a cluster, such as "raft-host dev".
func Example() {
	kv, err := client.New(client.Config{Endpoints: []string{"127.0.0.1:7400"}, Timeout: 10 * time.Second})
	if err != nil {
		log.Fatal(err)
	}
	defer kv.Close()
	ctx := context.Background()

	lease := client.PutOptions{IfAbsent: true, Expiry: ops.After(time.Minute)}
	if _, err := kv.PutWith(ctx, []byte("lock"), []byte("mine"), lease); errors.Is(err, ops.ErrGuard) {
		fmt.Println("someone else has the lock")
	}

	// Keys with one {tag} change together.
	_, err = kv.Do(ctx, ops.Txn{Ops: []ops.Op{
		{Kind: ops.Increment, Key: []byte("{bank}alice"), N: -5},
		{Kind: ops.Increment, Key: []byte("{bank}bob"), N: 5},
	}})
	if err != nil {
		fmt.Println(err)
	}
	for entry, err := range kv.Entries(ctx, ops.Scan{Prefix: []byte("{bank}")}) {
		fmt.Println(string(entry.Key), string(entry.Value), err)
	}
}
