package host_test

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/transport/memory"
)

// A loneHost is a cluster of one in a real directory. Shard 1 has been saved to a
// snapshot file, and shard 2 is small.
type loneHost struct {
	t   *testing.T
	dir string
}

func (l loneHost) must(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

func (l loneHost) open() (*host.Host, error) {
	tr, err := memory.NewNetwork().Listen("a")
	l.must(err)
	return host.Open(host.Config{
		Name: "a", Dir: l.dir, Transport: tr, LogBytes: 64 << 10,
		Machines: new(testmachine.Machines).Factories(), Logger: slog.New(slog.DiscardHandler),
	})
}

func newLoneHost(t *testing.T) loneHost {
	l := loneHost{t, t.TempDir()}
	h, err := l.open()
	l.must(err)
	l.must(h.Create(t.Context(),
		host.Spec{ID: 1, Kind: testmachine.Memory, Params: testmachine.Padding(100 << 10)}, host.Spec{ID: 2, Kind: testmachine.Memory}))
	for range 5 {
		_, err := h.Shard(1).Write(t.Context(), make([]byte, 20<<10))
		l.must(err)
	}
	time.Sleep(time.Second)
	l.must(h.Close())
	return l
}

// reopens checks that the host comes back with all that it had.
func (l loneHost) reopens() {
	l.t.Helper()
	h, err := l.open()
	l.must(err)
	got, err := h.Shard(1).Read(l.t.Context(), nil)
	if l.must(h.Close()); err != nil || testmachine.Parse(got).Count != 5 {
		l.t.Errorf("the shard holds %x, %v", got, err)
	}
}

func (l loneHost) refuses(words ...string) {
	l.t.Helper()
	h, err := l.open()
	if err == nil {
		l.must(h.Close())
	}
	if err == nil || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(err.Error(), w) }) {
		l.t.Errorf("opening gave %v, and should be refused with %q", err, words)
	}
}

func (l loneHost) first(pattern string) string {
	l.t.Helper()
	paths, _ := filepath.Glob(filepath.Join(l.dir, pattern))
	if len(paths) == 0 {
		l.t.Fatalf("there is no %s", pattern)
	}
	return paths[0]
}

// flip damages a file, or repairs it again.
func (l loneHost) flip(path string, offset int) {
	data, err := os.ReadFile(path)
	l.must(err)
	data[offset] ^= 1
	l.must(os.WriteFile(path, data, 0o600))
}

func TestADirectoryInUseIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLoneHost(t)
		h, err := l.open()
		l.must(err)
		l.refuses(l.dir, "in use")
		l.must(h.Close())
		l.reopens()
	})
}

func TestADirectoryThatLostAPartIsRefusedUntilItIsPutBack(t *testing.T) {
	for part, words := range map[string]string{"log": "lost its log", "identity": "lost its identity", "log/manifest": "manifest", "log/*.seg": ".seg"} {
		synctest.Test(t, func(t *testing.T) {
			l := newLoneHost(t)
			paths, _ := filepath.Glob(filepath.Join(l.dir, part))
			aside := t.TempDir()
			for _, path := range paths {
				l.must(os.Rename(path, filepath.Join(aside, filepath.Base(path))))
			}
			l.refuses(l.dir, words)
			l.refuses(l.dir, words)
			for _, path := range paths {
				l.must(os.Rename(filepath.Join(aside, filepath.Base(path)), path))
			}
			l.reopens()
		})
	}
}

func TestADamagedLogIsRefusedAndLeftAsItIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLoneHost(t)
		segments, _ := filepath.Glob(filepath.Join(l.dir, "log", "*.seg"))
		flipAll := func() {
			for _, path := range segments {
				if info, err := os.Stat(path); err == nil && info.Size() > 600 {
					l.flip(path, 600)
				}
			}
		}
		flipAll()
		l.refuses("damaged", ".seg at offset 512")
		flipAll()
		l.reopens()
	})
}

func TestADamagedOrLostSnapshotStopsOnlyItsShard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLoneHost(t)
		path := l.first("snapshots/1-*.snap")
		onlyShardOneFails := func() {
			h, err := l.open()
			l.must(err)
			_, err = h.Shard(2).Write(t.Context(), nil)
			l.must(err)
			synctest.Wait()
			replicas, err := h.Replicas(t.Context())
			if l.must(errors.Join(err, h.Close())); !strings.Contains(replicas[0].Failure, path) {
				t.Errorf("the failure %q does not name %s", replicas[0].Failure, path)
			}
		}
		l.flip(path, 50<<10)
		onlyShardOneFails()
		l.flip(path, 50<<10)
		l.must(os.Rename(path, path+".aside"))
		onlyShardOneFails()
		l.must(os.Rename(path+".aside", path))
		l.reopens()
	})
}
