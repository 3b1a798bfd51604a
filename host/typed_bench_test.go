package host_test

import (
	"log/slog"
	"testing"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

type purchase struct {
	Item  string
	Count int
}

type purchases struct{ Count int }

func (p *purchases) Apply(c purchase, _ shard.Stamp) (int, error) {
	p.Count += c.Count
	return p.Count, nil
}

func (p *purchases) Query(struct{}) (int, error) { return p.Count, nil }

// BenchmarkTypedWrites shows what encoding and the checks of kind and fields cost.
func BenchmarkTypedWrites(b *testing.B) {
	kind := shard.InMemory("purchases", &purchases{})
	c := hosttest.New(b, hosttest.Config{
		Machines:  map[string]shard.Factory{kind.Name(): kind.Open},
		Configure: func(c *host.Config) { c.Logger = slog.New(slog.DiscardHandler) },
	})
	if err := c.Host("a").Create(b.Context(), host.Spec{ID: 1, Kind: kind.Name()}); err != nil {
		b.Fatal(err)
	}
	batch := make([]purchase, 1000)
	for i := range batch {
		batch[i] = purchase{"pear", 1}
	}
	typed := host.Bind(kind, c.Host(c.Leader(1)).Shard(1))
	b.ReportAllocs()
	for b.Loop() {
		if _, err := typed.WriteBatch(b.Context(), batch); err != nil {
			b.Fatal(err)
		}
	}
}
