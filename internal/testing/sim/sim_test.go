package sim

import (
	"flag"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/swarm"
)

var (
	seeds = flag.Uint64("seeds", 150, "how many seeds to run")
	first = flag.Uint64("first", 1, "the first seed")
	seed  = flag.Uint64("seed", 0, "replay this one seed, and print its story")

	keepGoing  = flag.Bool("keep-going", false, "run all the seeds, even after one has failed")
	diskChecks = flag.Bool("disk-checks", true, "check the disks; without that, a loss of data must show in the calm")
)

func TestSeeds(t *testing.T) {
	// A run keeps little alive, so by default the collector would take a third of the time.
	defer debug.SetGCPercent(debug.SetGCPercent(1000))
	count := *seeds
	options := Options{SkipDiskChecks: !*diskChecks}
	if *seed != 0 {
		*first, count, options.Trace = *seed, 1, os.Stdout
	} else if testing.Short() {
		count = min(count, 30)
	}
	var (
		next  atomic.Uint64
		mu    sync.Mutex
		tally swarm.Tally[State]
		wg    sync.WaitGroup
	)
	for range runtime.GOMAXPROCS(0) {
		wg.Go(func() {
			for i := next.Add(1); i <= count && (*keepGoing || !t.Failed()); i = next.Add(1) {
				report, err := Run(*first+i-1, options)
				if err != nil {
					t.Errorf("seed %d: violation %v\nreplay: go test ./internal/testing/sim -run TestSeeds -disk-checks=%v -seed %[1]d", *first+i-1, err, *diskChecks)
				}
				if report.MetLimit {
					t.Logf("seed %d ended early, at the limit of level 1 on splits", *first+i-1)
				}
				mu.Lock()
				tally.Add(report.Reached)
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	if *seed != 0 || t.Failed() || testing.Short() {
		return
	}
	for _, state := range tally.Report(t, States) {
		t.Errorf("no seed reached %s", state)
	}
}

func TestASeedReplaysExactly(t *testing.T) {
	var previous uint64
	for seed := range uint64(5) {
		a, _ := Run(seed, Options{})
		b, _ := Run(seed, Options{Trace: io.Discard})
		if a.Digest != b.Digest || a.Digest == previous {
			t.Errorf("seed %d gave digests %x and %x, and the seed before it %x", seed, a.Digest, b.Digest, previous)
		}
		previous = a.Digest
	}
}
