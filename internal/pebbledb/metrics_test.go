package pebbledb

import (
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
)

// meter returns a function that collects a database's counters.
func meter(t *testing.T, db *DB) func() map[string]float64 {
	reader := sdkmetric.NewManualReader()
	if err := db.Meter(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))); err != nil {
		t.Fatal(err)
	}
	return func() map[string]float64 {
		var collected metricdata.ResourceMetrics
		if err := reader.Collect(t.Context(), &collected); err != nil {
			t.Fatal(err)
		}
		sums := map[string]float64{}
		for _, scope := range collected.ScopeMetrics {
			for _, m := range scope.Metrics {
				sum, _ := m.Data.(metricdata.Sum[float64])
				for _, p := range sum.DataPoints {
					sums[strings.TrimPrefix(m.Name, "raft_host.store.")] += p.Value
				}
			}
		}
		return sums
	}
}

func TestAStallIsMeasuredWhileItLasts(t *testing.T) {
	flushes := make(chan struct{})
	release := sync.OnceFunc(func() { close(flushes) })
	defer release()
	fs := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpCreate && strings.HasSuffix(op.Path, ".sst") {
			<-flushes
		}
		return nil
	}))
	layout := Layout{Regions: []Region{{}}, Counter: func([]byte) (int, bool) { return 0, false }}
	db, err := Open("db", Config{Name: "store", FS: fs, Layout: layout, Tune: func(o *pebble.Options) { o.MemTableSize = 64 << 10 }})
	if err != nil {
		t.Fatal(err)
	}
	counters := meter(t, db)
	if before := counters(); before["stalls"]+before["stalled"] != 0 {
		t.Errorf("before any write: %v", before)
	}

	var writer sync.WaitGroup
	writer.Go(func() {
		for i := range 200 {
			if err := db.Pebble.Set([]byte{byte(i)}, make([]byte, 4<<10), pebble.NoSync); err != nil {
				t.Error(err)
			}
		}
	})
	for counters()["stalled"] == 0 {
		time.Sleep(time.Millisecond)
	}
	release()
	writer.Wait()
	if after := counters(); after["stalls"] == 0 || after["written"] == 0 || counters()["stalled"] != after["stalled"] {
		t.Errorf("after the stall: %v", after)
	}
	if err := db.Close(); err != nil || len(counters()) > 0 {
		t.Errorf("after closing: %v, %v", counters(), err)
	}
}

func TestMetricsAreCollectedWhileTheManifestCannotBeWritten(t *testing.T) {
	var freeze atomic.Bool
	frozen, thawed := make(chan struct{}), make(chan struct{})
	fs := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if strings.Contains(op.Path, "MANIFEST") && freeze.Swap(false) {
			close(frozen)
			<-thawed
		}
		return nil
	}))
	layout := Layout{Regions: []Region{{}}, Counter: func([]byte) (int, bool) { return 0, false }}
	db, err := Open("db", Config{Name: "store", FS: fs, Layout: layout})
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	thaw := sync.OnceFunc(func() { close(thawed) })
	defer thaw()
	counters := meter(t, db)
	freeze.Store(true)
	if err := db.Pebble.Set([]byte("key"), nil, pebble.NoSync); err != nil {
		t.Fatal(err)
	}
	if _, err := db.Pebble.AsyncFlush(); err != nil {
		t.Fatal(err)
	}
	<-frozen
	for range 3 {
		got := counters()
		if _, ok := got["stalled"]; !ok || len(got) != 2 {
			t.Errorf("on a frozen disk the counters are %v, want only those of stalls", got)
		}
	}
	if n := db.meters.overdue.Load(); n != 1 {
		t.Errorf("%d calls wait for Pebble", n)
	}
	thaw()
	for counters()["written"] == 0 {
		time.Sleep(time.Millisecond)
	}
}
