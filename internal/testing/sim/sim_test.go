package sim

import (
	"flag"
	"io"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
)

var (
	seeds = flag.Uint64("seeds", 150, "how many seeds to run")
	first = flag.Uint64("first", 1, "the first seed")
	seed  = flag.Uint64("seed", 0, "replay this one seed, and print its story")
)

func TestSeeds(t *testing.T) {
	count := *seeds
	var story io.Writer
	if *seed != 0 {
		*first, count, story = *seed, 1, os.Stdout
	} else if testing.Short() {
		count = min(count, 30)
	}
	var (
		next       atomic.Uint64
		mu         sync.Mutex
		times, ins = make(map[State]int), make(map[State]int)
		wg         sync.WaitGroup
	)
	for range runtime.GOMAXPROCS(0) {
		wg.Go(func() {
			for i := next.Add(1); i <= count && !t.Failed(); i = next.Add(1) {
				report, err := Run(*first+i-1, story)
				if err != nil {
					t.Errorf("violation %v\nreplay: go test ./internal/testing/sim -run TestSeeds -seed %d", err, *first+i-1)
				}
				mu.Lock()
				for state, n := range report.Reached {
					times[state], ins[state] = times[state]+n, ins[state]+1
				}
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	if *seed != 0 || t.Failed() {
		return
	}
	for _, state := range States {
		t.Logf("%-45s %9d times, in %d of %d seeds", state, times[state], ins[state], count)
		if times[state] == 0 {
			t.Errorf("no seed reached %s", state)
		}
	}
}

func TestASeedReplaysExactly(t *testing.T) {
	var previous uint64
	for seed := range uint64(5) {
		a, _ := Run(seed, nil)
		b, _ := Run(seed, io.Discard)
		if a.Digest != b.Digest || a.Digest == previous {
			t.Errorf("seed %d gave digests %x and %x, and the seed before it %x", seed, a.Digest, b.Digest, previous)
		}
		previous = a.Digest
	}
}
