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

type Queue struct{ Jobs []string }

func (q *Queue) Apply(job string, _ shard.Stamp) (place int, err error) {
	q.Jobs = append(q.Jobs, job)
	return len(q.Jobs), nil
}

func (q *Queue) Query(struct{}) ([]string, error) { return q.Jobs, nil }

func Example() {
	check := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	ctx, kind := context.Background(), shard.InMemory("queue", &Queue{})
	dir, err := os.MkdirTemp("", "host")
	check(err)
	defer os.RemoveAll(dir)
	peers, err := memory.NewNetwork().Listen("a") // between processes, quic.Listen
	check(err)

	h, err := host.Open(host.Config{
		Name: "a", Dir: dir, Transport: peers, Logger: slog.New(slog.DiscardHandler),
		Machines: map[string]shard.Factory{kind.Name(): kind.Open},
	})
	check(err)
	defer h.Close()
	check(h.Create(ctx, host.Spec{ID: 1, Kind: kind.Name()}))
	queue := host.Bind(kind, h.Shard(1))

	// Both writes are in flight at once, and take effect in this order.
	wash, dry := queue.Submit(ctx, "wash"), queue.Submit(ctx, "dry")
	fmt.Println(wash.Wait())
	fmt.Println(dry.Wait())
	fmt.Println(queue.Read(ctx, struct{}{}))
	// Output:
	// 1 <nil>
	// 2 <nil>
	// [wash dry] <nil>
}
