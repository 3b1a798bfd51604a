package clustersim

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/testing/swarm"
)

var (
	seeds     = flag.Uint64("seeds", 60, "how many seeds to run")
	first     = flag.Uint64("first", 1, "the first seed")
	seed      = flag.Uint64("seed", 0, "run only this seed, and print its story")
	keepGoing = flag.Bool("keep-going", false, "run all the seeds, even after one has failed")
	stories   = flag.String("stories", "", "write the story of each seed that fails to this folder, and not to the log")
)

const (
	// coveringSeeds is enough to reach every state.
	coveringSeeds = 1000
	// hangTimeout is far more real time than a seed takes. A bubble's clock stands still
	// while a goroutine spins or waits for a mutex, so only a real one can tell a hang.
	hangTimeout = 5 * time.Minute
)

func TestSeeds(t *testing.T) {
	// Goroutines that hand work to each other cost the least on one thread. A run keeps
	// little alive, so by default the collector would take much of the time.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	defer debug.SetGCPercent(debug.SetGCPercent(800))
	if *seed != 0 {
		*first, *seeds = *seed, 1
	} else if testing.Short() {
		*seeds = min(*seeds, 10)
	}
	var tally swarm.Tally[State]
	for s := *first; s < *first+*seeds && (*keepGoing || !t.Failed()); s++ {
		watchdog := time.AfterFunc(hangTimeout, func() {
			debug.SetTraceback("all")
			panic(fmt.Sprintf("seed %d hangs", s))
		})
		report := Run(t, s)
		watchdog.Stop()
		tally.Add(report.Reached)
		if report.Violation != nil || *seed != 0 {
			tell(t, s, report)
		}
	}
	if *seed == 0 && !t.Failed() {
		if missed := tally.Report(t, States()); len(missed) > 0 && *seeds >= coveringSeeds {
			t.Errorf("no seed reached %q", missed)
		}
	}
}

func tell(t *testing.T, seed uint64, report Report) {
	t.Helper()
	if *stories == "" {
		t.Log(report.Story)
	} else if err := os.WriteFile(filepath.Join(*stories, fmt.Sprint(seed, ".txt")), fmt.Appendln(nil, report.Story, report.Violation), 0o600); err != nil {
		t.Error(err)
	}
	if report.Violation != nil {
		t.Errorf("seed %d: violation %v\nreplay: go test ./internal/testing/clustersim -run TestSeeds -failfast -count 20 -seed %[1]d", seed, report.Violation)
	}
}

func TestASeedGivesOneSchedule(t *testing.T) {
	describe := func(seed uint64) string {
		s := newSchedule(seed)
		var b strings.Builder
		for _, e := range s.timed {
			fmt.Fprintln(&b, e.Name, e.at, e.seed)
		}
		for _, step := range steps {
			for nth := range aimedPassages {
				e := s.aimed[passage{step, nth}]
				fmt.Fprintln(&b, e.Name, e.seed)
			}
		}
		return fmt.Sprint(s.settings, b.String())
	}
	for seed := range uint64(20) {
		if once, again, other := describe(seed), describe(seed), describe(seed+1); once != again || once == other {
			t.Errorf("seed %d gave\n%s\nand then\n%s\nand the next seed\n%s", seed, once, again, other)
		}
	}
}
