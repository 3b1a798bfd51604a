package upgrade

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

// features are used in turn on the hosts a to e, under load: twice at level 1, with
// old and new hosts mixed, and once at level 2. At level 1 a new feature must either
// work or be refused in words that name `upgrade finish`. After each, the replicas'
// hashes must be equal.
var features = []struct {
	name string
	use  func(w *world, level int)
}{
	{"moves and snapshots", moveShards},
	{"gates, credentials and sizes", useGates},
	{"splits", splitShard},
	{"large values", useLargeValues},
	{"commands of level 2", useLevel2Commands},
	{"watches", useWatches},
	{"transactions across shards", useTransactions},
	{"crashes", crashHosts},
	{"the causes of slow requests", askWhy},
	{"the release's command line", useOldCommands},
}

func (w *world) useFeatures(level int) {
	for _, f := range features {
		w.Logf("%s, at level %d", f.name, level)
		f.use(w, level)
		w.settle()
	}
}

// moveShards has an old and a new leader each send snapshots to an old and a new
// host. The values make the snapshots large enough to be streamed.
func moveShards(w *world, _ int) {
	kv := w.Client()
	for i := range 24 {
		if _, err := kv.Put(w.Context(), fmt.Append(nil, "large/", i), []byte(strings.Repeat(fmt.Sprint(i, " "), 40_000))); err != nil {
			w.Fatal(err)
		}
	}
	for i, s := range w.Shards() {
		id := fmt.Sprint(s.ID)
		w.Must("shard", "move", id, "--to", "a,b,c")
		w.Must("shard", "lead", id, "--to", []string{"a", "b"}[i%2])
	}
	w.Must("shard", "move", "--all", "--to", "c,d,e")
	w.Must("shard", "move", "directory", "--to", "a,d,e")
	w.Must("shard", "move", "--all", "--to", "a,b,d")
	w.Must("shard", "move", "directory", "--to", "a,b,c")
}

// splitShard splits through an old and a new host, each of which leads the shard.
func splitShard(w *world, _ int) {
	for i, name := range []string{"a", "b"} {
		id := fmt.Sprint(w.Shards()[i].ID)
		w.Must("shard", "lead", id, "--to", name)
		if r := w.through(w.Host(name), "shard", "split", id); r.Status != 0 {
			w.Fatalf("splitting through %s: %v", name, r)
		}
	}
}

// useLargeValues writes values of over 1 MiB while an old and a new host lead. From
// level 2 such values go between hosts in pieces, on the bulk lane.
func useLargeValues(w *world, level int) {
	for _, leader := range []string{"a", "b"} {
		for _, s := range w.Shards() {
			w.Must("shard", "lead", fmt.Sprint(s.ID), "--to", leader)
		}
		for _, name := range []string{"a", "b"} {
			value := strings.Repeat(fmt.Sprint(leader, name, level), 500_000)
			h := w.Host(name)
			if r := harness.RunProgram(w.T, w.release, w.CommandEnv(), value, "put", "pieces", "--endpoints", h.API); r.Status != 0 {
				w.Fatalf("writing through %s: %v", name, r)
			}
			if got, err := w.Client().Get(w.Context(), []byte("pieces")); err != nil || string(got.Value) != value {
				w.Fatalf("after a write through %s, read %d bytes, %v", name, len(got.Value), err)
			}
		}
	}
}

// useLevel2Commands goes through an old and a new host. Each command must be refused at
// level 1, and at level 2 must end with its own status and words.
func useLevel2Commands(w *world, level int) {
	for _, c := range []struct {
		line   string
		status int
		words  string
	}{
		{"count large/", 0, "24"},
		{"scan large/ --reverse --limit 1", 0, "large/9"},
		{"shard force 1", 1, "has a quorum"},
	} {
		if level == 1 {
			c.status, c.words = 1, "upgrade finish"
		}
		for _, name := range []string{"a", "b"} {
			if r := w.through(w.Host(name), strings.Fields(c.line)...); r.Status != c.status || !strings.Contains(r.Stdout+r.Stderr, c.words) {
				w.Errorf("%q through %s: want status %d and %q, got %v", c.line, name, c.status, c.words, r)
			}
		}
	}
}

// useWatches goes through an old and a new host. At level 2 the watch begins on shards whose keys
// were written at level 1, and its history must survive a move.
func useWatches(w *world, level int) {
	if level == 1 {
		for _, name := range []string{"a", "b"} {
			for _, args := range [][]string{{"watch", "large/"}, {"lock", "--endpoints", w.Host(name).API, "job", "--", "true"}} {
				if r := w.through(w.Host(name), args...); r.Status != 1 || !strings.Contains(r.Stderr, "upgrade finish") {
					w.Errorf("%q through %s: %v", args, name, r)
				}
			}
		}
		return
	}
	watch := harness.Spawn(w.T, "watch", w.CommandEnv(), "watch", "large/9", "--initial", "--keys-only")
	watch.AwaitOutput(`"key":"large/9"`)
	watch.Stop()
	var listed struct{ Cursor string }
	if err := json.Unmarshal([]byte(strings.Split(watch.Output(), "\n")[1]), &listed); err != nil {
		w.Fatal(err)
	}
	w.Must("lock", "job", "--", "true")
	w.Must("put", "large/9", "changed")
	w.Must("shard", "move", "--all", "--to", "c,d,e")
	watch = harness.Spawn(w.T, "watch", w.CommandEnv(), "watch", "large/9", "--from", listed.Cursor)
	watch.AwaitOutput(`"value":"changed"`)
	watch.Stop()
	w.Must("shard", "move", "--all", "--to", "a,b,d")
}

// useTransactions goes through an old and a new host. At level 2 it changes keys that were written at
// level 1, and an export of one instant must show that.
func useTransactions(w *world, level int) {
	path := filepath.Join(w.TempDir(), "transfer.json")
	transfer := `[{"op":"incr","key":"bank/alice","by":-1},{"op":"incr","key":"bank/zoe"},{"op":"copy","key":"bank/last","from":"bank/zoe"}]`
	if err := os.WriteFile(path, []byte(transfer), 0o600); err != nil {
		w.Fatal(err)
	}
	if level == 1 {
		w.Must("put", "bank/alice", "10")
	}
	for _, name := range []string{"a", "b"} {
		for _, args := range [][]string{{"txn", path}, {"export", "--instant", "--prefix", "bank/"}} {
			if r := w.through(w.Host(name), args...); level == 1 && (r.Status != 1 || !strings.Contains(r.Stderr, "upgrade finish")) || level == 2 && r.Status != 0 {
				w.Errorf("%q through %s: %v", args, name, r)
			}
		}
	}
	updateAfterAConflict(w)
	// A backup works at either level.
	w.Must("backup", filepath.Join(w.TempDir(), "backup"))
	if level == 1 {
		return
	}
	exported := w.Cluster.Run("export", "--instant", "--prefix", "bank/").Stdout
	for _, want := range []string{`"bank/alice","value":"8"`, `"bank/zoe","value":"2"`, `"bank/last","value":"2"`} {
		if !strings.Contains(exported, want) {
			w.Errorf("the export lacks %s:\n%s", want, exported)
		}
	}
}

// updateAfterAConflict asks for a turn, which only level 2 gives, on enough keys to reach every host.
func updateAfterAConflict(w *world) {
	kv := w.Client()
	for i := range 12 {
		key, calls := fmt.Append(nil, "updated/", i), 0
		_, err := kv.Update(w.Context(), [][]byte{key}, func([]ops.Entry) (_ []ops.Op, err error) {
			if calls++; calls == 1 {
				_, err = kv.Put(w.Context(), key, []byte("rival"))
			}
			return []ops.Op{{Kind: ops.Put, Key: key, Value: []byte("updated")}}, err
		})
		if err != nil || calls != 2 {
			w.Errorf("an update of %s ended after %d attempts: %v", key, calls, err)
		}
	}
}

func crashHosts(w *world, _ int) {
	for _, name := range []string{"a", "b"} {
		w.Host(name).Kill()
		w.load.AwaitProgress(2)
		w.Start(w.Host(name))
		w.settle()
	}
}

// askWhy goes through an old and a new host. It works at either level, and names the hosts
// that keep no records.
func askWhy(w *world, level int) {
	for _, name := range []string{"a", "b"} {
		if r := w.through(w.Host(name), "why"); r.Status != 0 || strings.Contains(r.Stdout, "runs the first release") != (level == 1) {
			w.Errorf("why through %s at level %d: %v", name, level, r)
		}
	}
}

func useOldCommands(w *world, _ int) {
	for _, args := range [][]string{{"status"}, {"host", "list"}, {"shard", "list"}, {"put", "old", "client"}, {"get", "old"}} {
		if r := harness.RunProgram(w.T, w.release, w.CommandEnv(), "", append(args, "--endpoints", w.Host("d").API)...); r.Status != 0 {
			w.Fatalf("%q: %v", args, r)
		}
	}
}
