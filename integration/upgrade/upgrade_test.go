// Package upgrade runs the first release beside this build, as real processes:
//
//	go test -C integration ./upgrade -upgrade
//
// A feature that needs a new level adds itself to the list in features_test.go.
package upgrade

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/operator/insight"
	"github.com/rafthost/raft-host/internal/testing/harness"
)

var enabled = flag.Bool("upgrade", false, "build the first release from git, and run it beside this build")

func TestMain(m *testing.M) {
	if flag.Parse(); !*enabled {
		os.Exit(m.Run())
	}
	os.Exit(harness.Main(m))
}

// A world is a cluster whose hosts each run the release or this build.
type world struct {
	*testing.T
	*harness.Cluster
	release string
	// load is nil in a test that has none.
	load *harness.Counters
}

// thisBuild is the [harness.Host.Program] of a new host.
const thisBuild = ""

func newWorld(t *testing.T, transport string) *world {
	if !*enabled {
		t.Skip("it builds the first release, and runs only with -upgrade")
	}
	return &world{T: t, release: harness.Release(t), Cluster: harness.New(t, transport, "--shards", "3", "--raft-log-mib", "1")}
}

func TestUpgradeGoBackAndFinishUnderLoad(t *testing.T) {
	harness.EachTransport(t, func(t *testing.T, transport string) {
		w := newWorld(t, transport)
		for _, name := range []string{"a", "b", "c"} {
			w.Add(name).Program = w.release
		}
		w.Found("a", "b", "c")
		w.Must("balance", "off")
		kv := w.Client()
		w.load = harness.StartCounters(t, kv, 16, 2)
		w.wantStatus(1)
		w.wantHeldBackBy("a", "b", "c")

		w.restart("a", thisBuild)
		w.Start(w.joiner("d", thisBuild, "b"), w.joiner("e", w.release, "a"))
		w.wantHeldBackBy("b", "c", "e")
		w.wantPage("a", "/metrics", `raft_host_cluster_level\S* 1\n`, `raft_host_cluster_hosts\{max_level="1".* 3\n`, `raft_host_cluster_hosts\{max_level="2".* 2\n`)
		w.wantPage("a", insight.OverviewPath, `"level":1`, `"max_level":1`, `"max_level":2`)
		w.useFeatures(1)

		// Host a goes back on a directory that this build has worked in.
		w.restart("b", thisBuild)
		w.restart("a", w.release)
		w.wantHeldBackBy("a", "c", "e")
		w.useFeatures(1)

		for _, name := range []string{"a", "c", "e"} {
			w.restart(name, thisBuild)
		}
		w.wantStatus(1)
		w.Host("d").Stop()
		w.wantFailure(w.Cluster.Run("upgrade", "finish"), `host "d" did not answer`)
		w.Start(w.Host("d"))
		w.restart("b", w.release) // a refused finish has bound nobody
		w.restart("b", thisBuild)
		w.Must("upgrade", "finish")
		w.wantStatus(2)
		w.wantPage("e", "/metrics", `raft_host_cluster_level\S* 2\n`)
		w.Must("upgrade", "finish")

		c := w.Host("c")
		c.Stop()
		w.wantFailure(harness.RunProgram(t, w.release, nil, "", c.Args...), "identity", "written by a newer release")
		w.Start(c)
		w.useFeatures(2)
		w.wantOldHostRefused("c")

		w.load.Stop()
		w.load.Check(t.Context(), kv)
		w.Must("verify")
	})
}

func TestANewClusterHasTheLevelOfItsOldestFounder(t *testing.T) {
	t.Run("all new", func(t *testing.T) {
		w := newWorld(t, "tcp")
		w.Found("a", "b")
		w.wantStatus(2)
		w.wantOldHostRefused("a")
	})
	t.Run("one old", func(t *testing.T) {
		w := newWorld(t, "quic")
		w.Add("b").Program = w.release
		w.Found("a", "b", "c")
		w.wantStatus(1)
		w.Must("put", "key", "value")
		w.restart("a", w.release)
		w.Must("verify")
	})
	t.Run("held back", func(t *testing.T) {
		w := newWorld(t, "tcp")
		w.Add("a", "--max-level", "1")
		w.Found("a")
		w.Start(w.joiner("b", w.release, "a"))
		w.Must("put", "key", "value")
		w.wantFailure(w.Cluster.Run("upgrade", "finish"), `"a" supports only level 1`, `"b" supports only level 1`)
	})
}

func (w *world) joiner(name, program, through string) *harness.Host {
	h := w.Add(name, "--join", w.Host(through).Peer)
	h.Program = program
	return h
}

// restart runs a host with a program, and waits until its replicas agree with the others.
func (w *world) restart(name, program string) {
	w.Helper()
	h := w.Host(name)
	h.Stop()
	h.Program = program
	w.Start(h)
	w.settle()
}

func (w *world) settle() {
	w.Helper()
	if w.load != nil {
		w.load.AwaitProgress(2)
	}
	w.Must("verify")
}

// through runs a command against one host.
func (w *world) through(h *harness.Host, args ...string) harness.Result {
	return w.Cluster.Run(append(args, "--endpoints", h.API)...)
}

func (w *world) wantFailure(r harness.Result, words ...string) {
	w.Helper()
	if r.Status != 1 || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(r.Stderr, word) }) {
		w.Fatalf("want status 1 and %q, got %v", words, r)
	}
}

// wantStatus requires that every host, old or new, leads to the same true report.
func (w *world) wantStatus(level int) {
	w.Helper()
	want := map[string]int{}
	for _, h := range w.Hosts {
		if want[h.Name] = 2; h.Program == w.release {
			want[h.Name] = 1
		}
	}
	for _, h := range w.Hosts {
		harness.Eventually(w.T, func() error {
			var report struct {
				Level int
				Hosts []struct {
					Name, Version string
					MaxLevel      int `json:"max_level"`
				}
			}
			r := w.through(h, "upgrade", "status", "--json")
			if err := json.Unmarshal([]byte(r.Stdout), &report); err != nil || report.Level != level {
				w.Fatalf("through %s, want level %d: %v", h.Name, level, r)
			}
			got := map[string]int{}
			for _, h := range report.Hosts {
				got[h.Name] = h.MaxLevel
			}
			if !maps.Equal(got, want) {
				return fmt.Errorf("through %s the hosts support %v, want %v", h.Name, got, want)
			}
			return nil
		})
	}
}

func (w *world) wantHeldBackBy(names ...string) {
	w.Helper()
	w.wantStatus(1)
	for _, h := range w.Hosts {
		r := w.through(h, "upgrade", "finish")
		for _, other := range w.Hosts {
			if r.Status != 1 || strings.Contains(r.Stderr, `"`+other.Name+`"`) != slices.Contains(names, other.Name) {
				w.Fatalf("through %s, want a refusal that names just %q: %v", h.Name, names, r)
			}
		}
	}
	if status := w.Must("status"); len(names) < len(w.Hosts) && !strings.Contains(status, "level 2 waits for "+strings.Join(names, ", ")) {
		w.Fatalf("the status does not show mixed versions:\n%s", status)
	}
}

func (w *world) wantPage(name, path string, patterns ...string) {
	w.Helper()
	request, err := http.NewRequestWithContext(w.Context(), http.MethodGet, "http://"+w.Host(name).API+path, nil)
	if err != nil {
		w.Fatal(err)
	}
	response, err := harness.HTTP.Do(request)
	if err != nil {
		w.Fatal(err)
	}
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	for _, pattern := range patterns {
		if err != nil || !regexp.MustCompile(pattern).Match(page) {
			w.Fatalf("%s of %s lacks %s: %v\n%.3000s", path, name, pattern, err, page)
		}
	}
}

func (w *world) wantOldHostRefused(through string) {
	w.Helper()
	late := w.joiner("late", w.release, through)
	w.Hosts = w.Hosts[:len(w.Hosts)-1]
	w.wantFailure(harness.RunProgram(w.T, w.release, nil, "", late.Args...), "upgrade finish", "run a newer release")
}
