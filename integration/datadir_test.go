package integration

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

// hashFiles describes a directory's files by their relative paths, but for its lock.
func hashFiles(t *testing.T, dir string) map[string][sha256.Size]byte {
	t.Helper()
	sums := map[string][sha256.Size]byte{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, e fs.DirEntry, err error) error {
		if err != nil || e.IsDir() || path == "lock" {
			return err
		}
		data, err := os.ReadFile(filepath.Join(dir, path))
		sums[path] = sha256.Sum256(data)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return sums
}

// A mishap is a cluster under checked load, in which things happen to the
// directory of one host.
type mishap struct {
	*harness.Cluster
	t      *testing.T
	victim *harness.Host
	load   *harness.Counters
}

// newMishap calls prepare, unless it is nil, before the victim first starts.
func newMishap(t *testing.T, prepare func(victim *harness.Host)) *mishap {
	c := harness.New(t, "tcp", "--shards", "2", "--election-timeout", "300ms")
	c.Add("a")
	c.Add("b")
	m := &mishap{Cluster: c, t: t, victim: c.Add("c")}
	if prepare != nil {
		prepare(m.victim)
	}
	c.Found("a", "b", "c")
	m.load = harness.StartCounters(t, c.Client(), 4, 1)
	m.load.AwaitProgress(2)
	return m
}

func (m *mishap) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

// ends requires that a host's process ends by itself, with words among its last.
func (m *mishap) ends(h *harness.Host, words ...string) {
	m.t.Helper()
	status := h.Wait()
	_, last, _ := strings.Cut(h.Output(), "raft-host: ")
	wantWords(m.t, harness.Result{Status: status, Stderr: last}, 1, words...)
}

// refuses requires that the victim does not start, and never takes a request.
func (m *mishap) refuses(words ...string) {
	m.t.Helper()
	m.victim.Spawn()
	m.ends(m.victim, words...)
	if strings.Contains(m.victim.Output(), `"msg":"listening"`) {
		m.t.Error("the host served before it refused")
	}
}

// finish requires that the others served throughout, and that the victim, which
// runs again, has every write and can stand in for one of them.
func (m *mishap) finish() {
	m.t.Helper()
	m.load.AwaitProgress(2)
	harness.Eventually(m.t, func() error {
		if r := m.Run("verify"); r.Status != 0 {
			return fmt.Errorf("verify: %v", r)
		}
		return nil
	})
	m.Hosts[0].Kill()
	m.load.AwaitProgress(2)
	m.load.Stop()
	m.load.Check(m.t.Context(), m.Client())
}

func (m *mishap) files(pattern string) []string {
	m.t.Helper()
	paths, err := filepath.Glob(filepath.Join(m.victim.Dir, pattern))
	if err != nil || len(paths) == 0 {
		m.t.Fatalf("there is no %s: %v", pattern, err)
	}
	return paths
}

// rewrite changes files. Its undo requires that the host has left them as they were.
func (m *mishap) rewrite(pattern string, change func([]byte) []byte) (undo func()) {
	sound, changed := map[string][]byte{}, map[string][]byte{}
	for _, path := range m.files(pattern) {
		data, err := os.ReadFile(path)
		m.must(err)
		sound[path], changed[path] = data, change(slices.Clone(data))
		m.must(os.WriteFile(path, changed[path], 0o600))
	}
	return func() {
		for path, data := range sound {
			if now, err := os.ReadFile(path); err != nil || !slices.Equal(now, changed[path]) {
				m.t.Fatalf("the host changed or deleted %s: %v", path, err)
			}
			m.must(os.WriteFile(path, data, 0o600))
		}
	}
}

// lose moves files or folders away. Its undo requires that none was made anew.
func (m *mishap) lose(pattern string) (undo func()) {
	paths, aside := m.files(pattern), m.t.TempDir()
	for _, path := range paths {
		m.must(os.Rename(path, filepath.Join(aside, filepath.Base(path))))
	}
	return func() {
		for _, path := range paths {
			if _, err := os.Stat(path); err == nil {
				m.t.Fatalf("the host made %s anew", path)
			}
			m.must(os.Rename(filepath.Join(aside, filepath.Base(path)), path))
		}
	}
}

func flipAt(offset int) func([]byte) []byte {
	return func(b []byte) []byte {
		if offset < len(b) {
			b[offset] ^= 1
		}
		return b
	}
}

func halve(b []byte) []byte { return b[:len(b)/2] }
func empty([]byte) []byte   { return nil }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func newerIdentity(b []byte) []byte {
	binary.BigEndian.PutUint32(b[8:], 99)
	b = b[:len(b)-4]
	return binary.BigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli))
}

func newerLog(b []byte) []byte {
	binary.LittleEndian.PutUint32(b[8:], 2)
	binary.LittleEndian.PutUint32(b[40:], crc32.Checksum(b[:40], castagnoli))
	return b
}

func TestADamagedOrIncompleteDirectoryIsRefusedUntilItIsMended(t *testing.T) {
	t.Parallel()
	m := newMishap(t, nil)
	m.victim.Stop()
	const anew = "join the cluster"
	for _, accident := range []struct {
		pattern string
		change  func([]byte) []byte // nil loses the files
		words   []string
	}{
		{"identity", flipAt(20), []string{"identity", "damaged", anew}},
		{"identity", empty, []string{"identity", "damaged", anew}},
		{"identity", newerIdentity, []string{"identity", "newer release", "run that release"}},
		{"identity", nil, []string{"lost its identity", "put that back"}},
		{"log", nil, []string{"lost its log", "put that back"}},
		{"log/*", nil, []string{"lost its log", "put that back"}},
		{"log/*.seg", nil, []string{".seg", "replace this host"}},
		{"log/*.seg", flipAt(600), []string{"damaged", ".seg at offset 512", "replace this host"}},
		{"log/*.seg", func(b []byte) []byte { return b[:1024] }, []string{"damaged", ".seg", "replace this host"}},
		{"log/manifest", nil, []string{"manifest", "replace this host"}},
		{"log/manifest", flipAt(22), []string{"damaged", "manifest", "replace this host"}},
		{"log/manifest", newerLog, []string{"newer format", "manifest", "release"}},
		{"store", nil, []string{"lost its store", "put that back"}},
		{"store/*.sst", nil, []string{"damaged", ".sst", anew}},
		{"store/*.sst", halve, []string{"damaged", ".sst", anew}},
		{"store/MANIFEST-*", nil, []string{"damaged", "MANIFEST", anew}},
		{"store/MANIFEST-*", flipAt(10), []string{"damaged", "MANIFEST", anew}},
		{"store/MANIFEST-*", empty, []string{"damaged", "MANIFEST", anew}},
		{"store/marker.manifest.*", nil, []string{"damaged", "marker.manifest", anew}},
		{"store/marker.format-version.*", nil, []string{"damaged", anew}},
	} {
		var undo func()
		if accident.change == nil {
			undo = m.lose(accident.pattern)
		} else {
			undo = m.rewrite(accident.pattern, accident.change)
		}
		m.refuses(append(accident.words, m.victim.Dir)...)
		undo()
	}

	marker := m.files("store/marker.format-version.*")[0]
	newer := strings.TrimSuffix(marker, filepath.Ext(marker)) + ".999"
	m.must(os.Rename(marker, newer))
	m.refuses("store", "newer format", "run the release that wrote it")
	m.must(os.Rename(newer, marker))

	m.must(os.Mkdir(filepath.Join(m.victim.Dir, "recovering"), 0o700))
	m.refuses("interrupted", "raft-host recover --dir")
	m.must(os.Remove(filepath.Join(m.victim.Dir, "recovering")))

	// A table is checked block by block, as it is read.
	undo := m.rewrite("store/*.sst", flipAt(10))
	m.victim.Spawn()
	m.ends(m.victim, "damaged", ".sst", anew)
	undo()

	// The map of shards is only a cache.
	m.rewrite("cluster.map", halve)
	m.Start(m.victim)
	m.victim.AwaitOutput("fetching it again")
	m.finish()
}

func TestAWrongSharedOrCopiedDirectoryIsRefused(t *testing.T) {
	t.Parallel()
	m := newMishap(t, nil)
	own := m.victim.Dir
	m.victim.Stop()
	in := func(dir string) *mishap {
		m.victim.SetFlag("--dir", dir)
		return m
	}
	in(m.Hosts[0].Dir).refuses(m.Hosts[0].Dir, "in use by another host", "a directory of its own")
	in(filepath.Join(own, "identity")).refuses("not a directory", "check the path")

	other := harness.New(t, "tcp", "--shards", "2")
	other.Found("x")
	stranger := other.Hosts[0]
	other.Must("put", "its", "own")
	stranger.Stop()
	before := hashFiles(t, stranger.Dir)
	in(stranger.Dir).refuses(`belongs to host "x", not "c"`, "another directory")
	if fmt.Sprint(before) != fmt.Sprint(hashFiles(t, stranger.Dir)) {
		t.Error("another host's directory was changed")
	}

	borrow := func(part string) (undo func()) {
		giveBack := m.lose(part)
		m.must(os.Rename(filepath.Join(stranger.Dir, part), filepath.Join(own, part)))
		return func() {
			m.must(os.Rename(filepath.Join(own, part), filepath.Join(stranger.Dir, part)))
			giveBack()
		}
	}
	undo := borrow("log")
	in(own).refuses("log belongs to another host", own)
	undo()
	undo = borrow("store")
	m.victim.Spawn()
	m.victim.AwaitOutput("belongs to another host or replica")
	m.load.AwaitProgress(2)
	m.victim.Stop()
	undo()
	other.Start(stranger)
	wantWords(t, other.Run("get", "its"), 0, "own")

	// However often it is tried, a copy never passes for the host that went on.
	twin := m.Add("c")
	m.must(os.CopyFS(twin.Dir, os.DirFS(own)))
	m.Start(m.victim)
	m.Must("verify")
	for range 3 {
		twin.Spawn()
		m.ends(twin, "old copy", "join from an empty")
	}
	m.finish()
}

func TestALostDirectoryMakesANewHost(t *testing.T) {
	t.Parallel()
	m := newMishap(t, nil)
	m.must(os.Rename(m.victim.Dir, m.victim.Dir+".gone"))
	m.ends(m.victim, m.victim.Dir, "deleted or moved while the host ran", "move it back")

	m.victim.Spawn()
	m.victim.AwaitOutput("is already founded")
	m.victim.Kill()
	if strings.Contains(m.victim.Output(), `"msg":"ready"`) {
		t.Error("an emptied founder took its old place")
	}
	args := m.victim.Args
	m.victim.Args = append(args[:slices.Index(args, "--bootstrap")], "--join", m.Hosts[0].Peer)
	m.Start(m.victim)
	harness.Eventually(t, func() error {
		for _, s := range m.Shards() {
			if s.Phase != "stable" || len(s.Replicas) != 3 || !s.Replicas[0].Reachable || !s.Replicas[1].Reachable || !s.Replicas[2].Reachable {
				return fmt.Errorf("shard %d is not whole again: %+v", s.ID, s)
			}
		}
		return nil
	})
	m.finish()
}
