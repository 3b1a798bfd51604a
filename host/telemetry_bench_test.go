package host_test

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// BenchmarkTelemetry measures pipelined writes of 16 bytes to 48 shards on three
// hosts, with real syncs and a state machine that does next to nothing. That is
// the worst case for telemetry: there is little else to a write.
func BenchmarkTelemetry(b *testing.B) {
	for _, c := range []struct {
		name    string
		metrics bool
		// oneIn is how many requests there are to a trace. Zero is no provider,
		// and a negative number a provider that is given no request.
		oneIn int
	}{
		{"off", false, 0}, {"metrics", true, 0}, {"unsampled", true, -1}, {"sampled=0.1%", true, 1000}, {"sampled=1%", true, 100},
	} {
		b.Run(c.name, func(b *testing.B) {
			benchmarkWrites(b, func(config *host.Config) {
				if c.metrics {
					config.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
				}
				if c.oneIn != 0 {
					provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(tracetest.NewNoopExporter()))
					b.Cleanup(func() { _ = provider.Shutdown(context.Background()) })
					config.TracerProvider = provider
					config.Sample = func(shard.ID) bool { return c.oneIn > 0 && rand.IntN(c.oneIn) == 0 }
				}
			})
		})
	}
}

func benchmarkWrites(b *testing.B, configure func(*host.Config)) {
	const shards, inFlight = 48, 256
	check := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	network, founders := memory.NewNetwork(), map[string]string{"a": "a", "b": "b", "c": "c"}
	var hosts []*host.Host
	for _, name := range []string{"a", "b", "c"} {
		transport, err := network.Listen(name)
		check(err)
		config := host.Config{
			Name: name, Dir: b.TempDir(), Transport: transport, Founders: founders, Logger: slog.New(slog.DiscardHandler),
			Machines: new(testmachine.Machines).Factories(),
		}
		configure(&config)
		h, err := host.Open(config)
		check(err)
		b.Cleanup(func() { check(h.Close()) })
		hosts = append(hosts, h)
	}
	ctx := b.Context()
	check(hosts[0].Ready(ctx))
	var leaders []host.Shard
	for id := shard.ID(1); id <= shards; id++ {
		h := hosts[id%3]
		check(h.Create(ctx, host.Spec{ID: id, Kind: testmachine.Memory, Params: testmachine.Padding(0), Voters: hosts[0].Founders()}))
		check(h.Shard(id).TransferLeadership(ctx, h.ID()))
		leaders = append(leaders, h.Shard(id))
	}

	b.ReportAllocs()
	b.ResetTimer()
	var writers sync.WaitGroup
	for _, s := range leaders {
		writers.Go(func() {
			var window [inFlight]*host.Pending
			command, writes := make([]byte, 16), b.N/shards+1
			for i := range writes + inFlight {
				if p := window[i%inFlight]; p != nil {
					if _, err := p.Wait(); err != nil {
						b.Error(err)
						return
					}
				}
				if window[i%inFlight] = nil; i < writes {
					window[i%inFlight] = s.Submit(ctx, command)
				}
			}
		})
	}
	writers.Wait()
	b.StopTimer()
}
