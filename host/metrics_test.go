package host_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/base/vfs"
)

// A frozenDisk does not tell its space until it has thawed.
type frozenDisk struct {
	vfs.FS
	asked  atomic.Int32
	thawed chan struct{}
}

func (d *frozenDisk) Space() (free, size int64) {
	d.asked.Add(1)
	<-d.thawed
	return 1, 2
}

// meteredHost opens one host, and returns its directory, its provider, and a function that
// collects the names of its metrics.
func meteredHost(t *testing.T) (dir string, _ metric.MeterProvider, collect func(context.Context) []string) {
	reader := sdkmetric.NewManualReader()
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	hosttest.New(t, hosttest.Config{Hosts: []string{"a"}, Configure: func(c *host.Config) { dir, c.MeterProvider = c.Dir, provider }})
	return dir, provider, func(ctx context.Context) (names []string) {
		var collected metricdata.ResourceMetrics
		if err := reader.Collect(ctx, &collected); err != nil {
			t.Errorf("the SDK would export nothing, after: %v", err)
		}
		for _, scope := range collected.ScopeMetrics {
			for _, m := range scope.Metrics {
				names = append(names, m.Name)
			}
		}
		return names
	}
}

func TestMetricsAreCollectedWhileTheDiskIsFrozen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, _, collect := meteredHost(t)
		disk := &frozenDisk{FS: vfs.For(dir), thawed: make(chan struct{})}
		vfs.Mount(dir, disk) // the cluster unmounts it
		time.AfterFunc(time.Minute, func() { close(disk.thawed) })
		for range 3 {
			if names := collect(t.Context()); !slices.Contains(names, "raft_host.replicas") || slices.Contains(names, "raft_host.disk.free") {
				t.Errorf("on a frozen disk the metrics are %q", names)
			}
		}
		if n := disk.asked.Load(); n != 1 {
			t.Errorf("the frozen disk was asked %d times", n)
		}
		<-disk.thawed
		synctest.Wait()
		if names := collect(t.Context()); !slices.Contains(names, "raft_host.disk.free") {
			t.Errorf("after the thaw the metrics are %q", names)
		}
	})
}

func TestACollectionThatRunsOutOfTimeKeepsTheOtherMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, provider, collect := meteredHost(t)
		var expire context.CancelFunc
		// The SDK calls this before the host's callback.
		if _, err := provider.Meter("test").Int64ObservableGauge("slow", metric.WithInt64Callback(func(context.Context, metric.Int64Observer) error {
			expire()
			return nil
		})); err != nil {
			t.Fatal(err)
		}
		for range 10 {
			ctx, cancel := context.WithCancel(t.Context())
			expire = cancel
			if names := collect(ctx); !slices.Contains(names, "raft_host.queue.size") {
				t.Errorf("the metrics are %q", names)
			}
			cancel()
		}
	})
}
