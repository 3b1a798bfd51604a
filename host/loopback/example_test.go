package loopback_test

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/host/loopback"
)

func Example() {
	cluster, err := loopback.Open(3, nil)
	if err != nil {
		panic(err)
	}
	defer cluster.Close()
	h := cluster.Hosts[0]
	fmt.Println(h.Ready(context.Background()), len(h.Founders()))
	// Output: <nil> 3
}
