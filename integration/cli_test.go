package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

// A shell runs commands and checks how they end.
type shell struct {
	t   *testing.T
	env []string
}

// prints requires success and an exact output.
func (s shell) prints(want, stdin string, args ...string) {
	s.t.Helper()
	if r := harness.Run(s.t, s.env, stdin, args...); r.Status != 0 || r.Stdout != want {
		s.t.Errorf("%.100q: %v\nwant: %.2000s", args, r, want)
	}
}

// ends requires an exit status, and some text in either stream.
func (s shell) ends(status int, want, stdin string, args ...string) harness.Result {
	s.t.Helper()
	r := harness.Run(s.t, s.env, stdin, args...)
	if r.Status != status || !strings.Contains(r.Stdout+r.Stderr, want) {
		s.t.Errorf("%.100q: %v\nwant status %d and %q", args, r, status, want)
	}
	return r
}

func decode[T any](t *testing.T, text string) (v T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &v); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return v
}

func startDev(t *testing.T, port int, args ...string) (*harness.Process, shell) {
	dev := harness.Spawn(t, "dev", nil, append([]string{"dev", "--port", fmt.Sprint(port), "--transport", harness.Transport("quic")}, args...)...)
	dev.AwaitOutput("ready: ")
	return dev, shell{t, []string{fmt.Sprint("RAFT_HOST_ENDPOINTS=127.0.0.1:", port+1), "RAFT_HOST_TIMEOUT=1m"}}
}

func TestDataCommands(t *testing.T) {
	t.Parallel()
	port, dir := harness.Ports(t), t.TempDir()
	dev, sh := startDev(t, port, "--dir", dir)
	type record struct{ Version, Expires uint64 }

	sh.prints("", "", "put", "k/text", "hello")
	sh.prints("hello", "", "get", "k/text")
	sh.prints("", "\x00\xff\n", "put", "k/bytes")
	sh.prints("\x00\xff\n", "", "get", "k/bytes")
	sh.ends(1, "key not found", "", "get", "k/absent")
	sh.ends(1, "condition failed", "", "put", "k/text", "x", "--if-absent")
	version := decode[record](t, sh.ends(0, `"value":"hello"`, "", "get", "k/text", "--json").Stdout).Version
	sh.ends(1, fmt.Sprint("at version ", version), "", "put", "k/text", "x", "--if-version", fmt.Sprint(version+1))
	sh.prints("", "", "put", "k/text", "<a&b>", "--if-version", fmt.Sprint(version))
	sh.prints("1\n", "", "incr", "k/n")
	sh.prints("-4\n", "", "incr", "k/n", "-5")
	sh.ends(1, "not a 64-bit integer", "", "incr", "k/text")
	sh.prints("", "", "put", "k/two\nlines", "")
	sh.prints("k/bytes\nk/n\nk/text\n\"k/two\\nlines\"\n", "", "scan", "k/")
	sh.prints("k/bytes\t\"\\x00\\xff\\n\"\nk/n\t-4\n", "", "scan", "--values", "--limit", "2")
	sh.prints("k/text\nk/n\n", "", "scan", "--reverse", "--from", "k/c", "--end", "k/two")
	sh.ends(2, "lower bound", "", "scan", "--reverse", "--from", "z", "--end", "a")
	sh.prints("2\n", "", "count", "k/t")
	sh.prints("", "", "put", "gone/1", "")
	sh.prints("", "", "put", "gone/2", "")
	sh.ends(2, "--all", "", "del", "--prefix", "")
	sh.ends(2, "only one", "", "del", "k/n", "--prefix", "gone/")
	sh.prints("2\n", "", "del", "--prefix", "gone/")
	shell{t, append(sh.env, "RAFT_HOST_FROM=z")}.prints(`{"keys":4}`+"\n", "", "count", "--json")

	large := strings.Repeat("0123456789abcdef", ops.MaxValueBytes/16)
	sh.prints("", large, "put", "large")
	sh.ends(0, "imported 1 key", sh.ends(0, "exported 1 key", "", "export", "--prefix", "large").Stdout, "import")
	sh.prints(large, "", "get", "large")
	sh.ends(1, "8 MiB", large+"x", "put", "large")
	sh.ends(1, "16 KiB", "", "put", strings.Repeat("k", ops.MaxKeyBytes+1), "v")
	sh.prints("", "", "del", "large")
	sh.ends(1, "key not found", "", "del", "large")

	sh.prints("", "", "put", "brief", "v", "--ttl", "1h")
	sh.ends(0, `"expires":`, "", "export", "--prefix", "brief")
	sh.prints("", "", "expire", "brief", "never")
	sh.prints(`{"key":"brief","value":"v"}`+"\n", "", "export", "--prefix", "brief")
	sh.prints("", "", "expire", "brief", "50ms")
	harness.Eventually(t, func() error {
		if r := harness.Run(t, sh.env, "", "get", "brief"); !strings.Contains(r.Stderr, "key not found") {
			return fmt.Errorf("the key has not expired: %v", r)
		}
		return nil
	})

	const exported = `{"key":"k/bytes","value_base64":"AP8K"}
{"key":"k/n","value":"-4"}
{"key":"k/text","value":"<a&b>"}
{"key":"k/two\nlines","value":""}
`
	sh.prints(exported, "", "export")
	imported := strings.ReplaceAll(exported, `"k/`, `"i/`)
	sh.ends(0, "imported 4 keys", "\uFEFF"+strings.ReplaceAll(imported, "\n", "\r\n\r\n"), "import")
	sh.prints(imported, "", "export", "--prefix", "i/")
	var lines strings.Builder
	for i := range 100 {
		fmt.Fprintf(&lines, `{"key":"last","value":"%d"}`+"\n", i)
	}
	sh.ends(1, `line 101: "value" is missing`, lines.String()+`{"key":"x"}`+"\n"+`{"key":"last","value":"after"}`, "import")
	sh.ends(1, "line 1: \"expires\" must be in Unix milliseconds", `{"key":"last","value":"","expires":1798761600}`, "import")
	sh.prints("99", "", "get", "last")
	sh.ends(0, "imported 1 key; 1 item had already expired", `[{"key":"last","value":""}, {"key":"old","value":"","expires":1000000000000}]`, "import")

	report := decode[struct{ Puts, Gets, Errors int }](t, sh.ends(0, "", "", "bench", "--duration", "300ms", "--keys", "50", "--reads", "50", "--json").Stdout)
	if report.Puts == 0 || report.Gets == 0 || report.Errors != 0 {
		t.Errorf("bench: %+v", report)
	}

	// With --dir the data outlives the process.
	dev.Stop()
	file := filepath.Join(t.TempDir(), "export.jsonl")
	if err := os.WriteFile(file, []byte("earlier"), 0o600); err != nil {
		t.Fatal(err)
	}
	sh.ends(1, "no host answered", "", "export", file, "--timeout", "200ms")
	if data, _ := os.ReadFile(file); string(data) != "earlier" {
		t.Errorf("a failed export left %q", data)
	}
	dev, sh = startDev(t, port, "--dir", dir)
	sh.ends(0, "exported 4 keys", "", "export", file, "--prefix", "k/")
	if data, _ := os.ReadFile(file); string(data) != exported {
		t.Errorf("after a restart: %s", data)
	}
	dev.Stop()
}

func TestOperatingCommands(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "4")
	c.Found("a", "b", "c")
	c.Must("balance", "off") // or on a slow machine it would move the shards before the test does
	c.Join("d", "e")
	sh := shell{t, c.CommandEnv()}
	expect := func(id, phase, voters, outgoing string) harness.Shard {
		t.Helper()
		s := c.Shards(id)[0]
		if s.Phase != phase || strings.Join(s.Voters, ",") != voters || strings.Join(s.Outgoing, ",") != outgoing {
			t.Fatalf("got %+v, want %s with voters %q and outgoing %q", s, phase, voters, outgoing)
		}
		return s
	}
	sh.ends(0, "4 of 4 shards have a quorum", "", "status")
	sh.ends(0, `"outgoing": []`, "", "shard", "list", "--json")
	sh.ends(0, c.Host("e").API, "", "host", "list")
	sh.prints("", "", "put", "key", "value")

	sh.ends(1, `unknown host`, "", "shard", "move", "1", "--to", "a,z")
	sh.ends(1, "twice", "", "shard", "move", "1", "--to", "a,a")
	sh.ends(1, "no such shard: 99", "", "shard", "move", "99", "--to", "a")
	index := expect("1", "stable", "a,b,c", "").ConfigIndex
	sh.ends(1, "membership has changed", "", "shard", "move", "1", "--to", "c,d,e", "--if-index", fmt.Sprint(index+1))
	sh.prints("1 shard held on the way to c,d,e\n", "", "shard", "move", "1", "--to", "c,d,e", "--hold", "--if-index", fmt.Sprint(index))
	expect("1", "joint", "c,d,e", "a,b,c")
	sh.ends(0, "shard 1: held joint, a,b,c to c,d,e", "", "status")
	sh.ends(1, "wrong phase", "", "shard", "cancel", "1")
	r := sh.ends(1, "shard 1: another change is under way", "", "shard", "move", "1", "2", "--to", "b,c,d")
	if r.Stdout != "1 shard now on b,c,d\n" {
		t.Errorf("the other shard's move: %v", r)
	}
	sh.ends(0, "finished", "", "shard", "finish", "1")
	expect("1", "stable", "c,d,e", "")
	for _, leader := range []string{"d", "e"} {
		harness.Eventually(t, func() error {
			before := c.Shards("1")[0]
			sh.ends(0, "led by "+leader, "", "shard", "lead", "1", "--to", leader)
			s := c.Shards("1")[0]
			if s.Leader == leader {
				return nil
			}
			err := fmt.Errorf("the leader is %q in term %d, want %s after %q in term %d", s.Leader, s.Term, leader, before.Leader, before.Term)
			// A transfer takes one term. A further one is an election, after a stall.
			if s.Term == before.Term || s.Term == before.Term+1 && before.Leader != leader {
				t.Fatal(err)
			}
			return err
		})
	}
	sh.ends(1, "invalid change", "", "shard", "lead", "1", "--to", "a")
	sh.prints("4 of 4 shards verified\n", "", "verify")

	// A new side without a majority keeps its shard in catch-up.
	c.Host("d").Kill()
	c.Host("e").Kill()
	sh.ends(0, "moving", "", "shard", "move", "3", "--to", "c,d,e", "--no-wait")
	harness.Eventually(t, func() error {
		if out := c.Must("shard", "list", "3"); !strings.Contains(out, "old side 3 of 3 reachable; new side lacks a majority (1 of 3 reachable)") {
			return fmt.Errorf("shard list: %s", out)
		}
		return nil
	})
	if s := expect("3", "catch-up", "a,b,c", ""); !slices.Equal(s.Learners, []string{"d", "e"}) {
		t.Errorf("learners %v", s.Learners)
	}
	waiting := harness.Spawn(t, "shard move", sh.env, "shard", "move", "3", "--to", "c,d,e")
	waiting.AwaitOutput("new side lacks a majority")
	sh.ends(0, "cancelled", "", "shard", "cancel", "3")
	if status := waiting.Wait(); status != 1 || !strings.Contains(waiting.Output(), "cancelled") {
		t.Errorf("the waiting move ended with %d: %s", status, waiting.Output())
	}
	expect("3", "stable", "a,b,c", "")
	harness.Eventually(t, func() error { // a stall can use up the time before a host answers
		r := c.Run("status", "--timeout", "2s")
		if r.Status != 1 {
			t.Fatalf("status without a quorum: %v", r)
		}
		if !strings.Contains(r.Stdout, "shard 1: the shard lacks a majority (1 of 3 reachable)") {
			return fmt.Errorf("status: %v", r)
		}
		return nil
	})
	sh.ends(1, "shard 1: no quorum", "", "verify", "1")
}
