package commands_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/admin/commands"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// notes is a state machine that keeps all that it is given.
type notes struct{ Texts []string }

func (n *notes) Apply(text string, _ shard.Stamp) (int, error) {
	n.Texts = append(n.Texts, text)
	return len(n.Texts), nil
}

// Query gives the number of bytes.
func (n *notes) Query(struct{}) (int, error) { return len(strings.Join(n.Texts, "")), nil }

var (
	named = shard.InMemory("note", &notes{})
	keyed = shard.InMemory("shelf", &notes{})
)

// An app is an application whose hosts serve on loopback, and reach each other in memory.
type app struct {
	*testing.T
	hosts     map[string]*cluster.Cluster
	stop      map[string]func()
	endpoints []string
	network   *memory.Network
}

// start founds a cluster. Each host has an HTTP server of the test's, which wrap may change.
func start(t *testing.T, cfg admin.Config, wrap func(http.Handler) http.Handler, names ...string) *app {
	t.Helper()
	a := &app{T: t, hosts: map[string]*cluster.Cluster{}, stop: map[string]func(){}, network: memory.NewNetwork()}
	founders := map[string]string{}
	for _, name := range names {
		founders[name] = name
	}
	for _, name := range names {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		a.check(err)
		peers, err := a.network.Listen(name)
		a.check(err)
		node := cluster.Config{
			Host: host.Config{
				Name: name, Dir: t.TempDir(), Transport: peers, Founders: founders,
				ElectionTimeout: 300 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
			},
			Named:  map[string]shard.Factory{named.Name(): named.Open},
			Spaces: []cluster.Space{{Kind: keyed.Name(), Machine: keyed.Open, Splits: []string{"m"}}},
		}
		cfg.Addr = listener.Addr().String()
		operated, err := admin.New(&node.Host, cfg)
		a.check(err)
		c, err := cluster.Open(node)
		a.check(err)
		handler, err := operated.Handler(c, nil)
		a.check(err)
		if wrap != nil {
			handler = wrap(handler)
		}
		server := &http.Server{Handler: handler, Protocols: new(http.Protocols)}
		server.Protocols.SetUnencryptedHTTP2(true)
		go func() { _ = server.Serve(listener) }()
		a.hosts[name], a.endpoints = c, append(a.endpoints, cfg.Addr)
		a.stop[name] = sync.OnceFunc(func() { server.Close(); operated.Close(); c.Close() })
		t.Cleanup(a.stop[name])
	}
	for _, c := range a.hosts {
		a.check(c.Ready(t.Context()))
	}
	return a
}

func (a *app) check(err error) {
	a.Helper()
	if err != nil {
		a.Fatal(err)
	}
}

// run requires a command to end with a status, and to print some text to either stream.
func (a *app) run(status int, text string, args ...string) string {
	a.Helper()
	var stdout, stderr strings.Builder
	args = append(args, "--endpoints", strings.Join(a.endpoints, ","), "--timeout", "60s")
	if got := commands.Run(a.Context(), "notes admin", args, &stdout, &stderr); got != status || !strings.Contains(stdout.String()+stderr.String(), text) {
		a.Fatalf("%q: got status %d, want %d and %q\n%s%s", args, got, status, text, &stdout, &stderr)
	}
	return stdout.String()
}

func (a *app) write(name, text string) {
	a.Helper()
	_, err := cluster.BindNames(named, a.hosts["a"]).Write(a.Context(), name, text)
	a.check(err)
}

func (a *app) expectBytes(name string, want int) {
	a.Helper()
	if got, err := cluster.BindNames(named, a.hosts["a"]).Read(a.Context(), name, struct{}{}); got != want || err != nil {
		a.Fatalf("%s has %d bytes (%v), want %d", name, got, err, want)
	}
}

func TestListGivesKindsAndNames(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a")
	a.write("to do", "x")
	var list struct{ Shards []map[string]json.RawMessage }
	a.check(json.Unmarshal([]byte(a.run(0, "", "shard", "list", "--json")), &list))
	var got []string
	for _, s := range list.Shards {
		got = append(got, strings.Join(strings.Fields(fmt.Sprintf("%s,%s,%s,%s", s["kind"], s["name"], s["keys"], s["slots"])), ""))
	}
	if want := `["shelf",,{"start":"","end":"m"}, "shelf",,{"start":"m","end":""}, "note","todo",,]`; fmt.Sprint(got) != want {
		t.Errorf("got %v\nwant %s", got, want)
	}
	a.run(0, "to do", "shard", "list")
	a.run(1, "not part of a key space", "shard", "split", string(list.Shards[2]["id"]))
}

func TestCommandsMountUnderAnApplicationsOwnRoot(t *testing.T) {
	a := start(t, admin.Config{}, nil, "a")
	t.Setenv("RAFT_HOST_ENDPOINTS", a.endpoints[0])
	var out strings.Builder
	root := &cobra.Command{Use: "notes"}
	root.AddCommand(commands.All()...)
	root.SetOut(&out)
	root.SetArgs([]string{"status"})
	if err := root.ExecuteContext(t.Context()); err != nil || !strings.Contains(out.String(), "2 of 2 shards have a quorum") {
		t.Errorf("%v\n%s", err, &out)
	}
}

func TestDeleteNeedsConsentAndAName(t *testing.T) {
	t.Setenv("RAFT_HOST_ACCEPT_DATA_LOSS", "true") // which must not count
	a := start(t, admin.Config{}, nil, "a")
	a.write("old", "text")
	a.run(2, "give --accept-data-loss", "shard", "delete", "note", "old")
	a.run(1, `no note is named "odl"`, "shard", "delete", "note", "odl", "--accept-data-loss")
	a.run(1, `kind "nope"`, "shard", "delete", "nope", "old", "--accept-data-loss")
	a.run(1, "invalid name", "shard", "delete", "note", "", "--accept-data-loss")
	a.expectBytes("old", 4)
	a.run(0, `note "old" is deleted`, "shard", "delete", "note", "old", "--accept-data-loss")
	a.write("old", "x")
	a.expectBytes("old", 1)
}

func TestForceBringsBackAShardWithoutAQuorum(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	a.write("kept", "text")
	found, err := a.hosts["a"].Names("note").Find(t.Context(), "kept")
	a.check(err)
	id := fmt.Sprint(found)
	a.run(0, "", "verify", id) // so a has the write
	a.run(1, "quorum", "shard", "force", id, "--accept-data-loss")
	a.run(1, "no such shard", "shard", "force", "77", "--accept-data-loss")
	a.stop["b"]()
	a.stop["c"]()
	a.run(1, "fencing tokens of lost writes will be given out again.\nVoters afterwards: a\nHosts that can never rejoin: b,c", "shard", "force", id)
	if n := len(a.hosts["a"].Hosts()); n != 3 {
		t.Fatalf("a plan left %d hosts", n)
	}
	a.run(0, "Hosts that can never rejoin: b,c", "shard", "force", "directory", "--accept-data-loss")
	a.run(0, "Voters afterwards: a\n", "shard", "force", id, "--accept-data-loss")
	a.write("kept", "more")
	a.expectBytes("kept", 8)
}

func TestOnlyAnAdminTouchesTheData(t *testing.T) {
	t.Parallel()
	const reader, writer, owner = "reader-0123456789abcdef", "writer-0123456789abcdef", "owner-0123456789abcdef"
	dir := t.TempDir()
	tokens, folder := filepath.Join(dir, "tokens"), filepath.Join(dir, "backup")
	if err := os.WriteFile(tokens, fmt.Appendf(nil, "read %s\nwrite %s\nadmin %s\n", reader, writer, owner), 0o600); err != nil {
		t.Fatal(err)
	}
	a := start(t, admin.Config{Access: admin.Access{TokensFile: tokens}}, nil, "a")
	a.write("kept", "text")
	a.run(1, "token", "status")
	a.run(0, "kept", "shard", "list", "--token", reader)
	a.run(1, "admin role", "backup", folder, "--token", writer)
	a.run(0, "backed up", "backup", folder, "--token", owner)
	a.run(1, "admin role", "restore", folder, "--token", writer)
	a.run(1, "admin role", "shard", "delete", "note", "kept", "--accept-data-loss", "--token", writer)
	a.run(1, "admin role", "shard", "force", "1", "--token", writer)
	a.expectBytes("kept", 4)
}

// The backup is larger than the host's whole budget for the operator's requests.
func TestLargeBackupIsStreamedBothWays(t *testing.T) {
	t.Parallel()
	const shards, size = 10, 4 << 20
	from, to, folder := start(t, admin.Config{}, nil, "a"), start(t, admin.Config{}, nil, "a"), t.TempDir()
	for i := range shards {
		from.write(fmt.Sprint(i), strings.Repeat("x", size))
	}
	_, err := cluster.BindKeys(keyed, from.hosts["a"]).Write(t.Context(), "zoo", "abc")
	from.check(err)
	from.run(0, "backed up 12 shards (40.0 MiB)", "backup", folder)
	from.run(1, "is not empty", "backup", folder)
	from.run(1, "nothing was loaded: the cluster is not empty", "restore", folder)
	to.run(0, "restored 12 shards", "restore", folder)
	for i := range shards {
		to.expectBytes(fmt.Sprint(i), size)
	}
	if n, err := cluster.BindKeys(keyed, to.hosts["a"]).Read(t.Context(), "zoo", struct{}{}); n != 3 || err != nil {
		t.Errorf("the key space has %d bytes: %v", n, err)
	}
}

func TestRestoreRefusesADamagedFileAndTheWrongProgram(t *testing.T) {
	t.Parallel()
	from, to, file := start(t, admin.Config{}, nil, "a"), start(t, admin.Config{}, nil, "a"), filepath.Join(t.TempDir(), "file")
	from.write("kept", "text")
	var whole bytes.Buffer
	from.check(from.hosts["a"].Backup(t.Context(), &whole))
	flipped := bytes.Replace(whole.Bytes(), []byte("text"), []byte("test"), 1)
	for _, damaged := range [][]byte{nil, whole.Bytes()[:whole.Len()-1], flipped} {
		to.check(os.WriteFile(file, damaged, 0o600))
		to.run(1, "damaged or incomplete", "restore", file)
	}
	to.run(1, "is not a whole backup", "restore", t.TempDir())
	to.check(os.WriteFile(file, whole.Bytes(), 0o600))
	start(t, admin.Config{Service: "raft-host"}, nil, "a").run(1, "the cluster runs the key-value store", "restore", file)
	to.run(0, "checked 3 shards", "restore", file, "--check")
	to.run(0, "restored 3 shards", "restore", file)
	to.expectBytes("kept", 4)
}

// A cutStream passes so many bytes of a request or a response, and then breaks the stream.
type cutStream struct {
	http.ResponseWriter
	io.ReadCloser
	left int
	cut  func()
}

func (s *cutStream) count(n int, err error) (int, error) {
	if s.left -= n; s.left < 0 {
		s.cut()
		return 0, io.ErrUnexpectedEOF
	}
	return n, err
}

func (s *cutStream) Read(p []byte) (int, error)  { return s.count(s.ReadCloser.Read(p)) }
func (s *cutStream) Write(p []byte) (int, error) { return s.count(s.ResponseWriter.Write(p)) }
func (s *cutStream) Flush()                      { _ = http.NewResponseController(s.ResponseWriter).Flush() }

// cutFirst breaks off the first call of a method, on whichever host, after a mebibyte.
func cutFirst(method string) func(http.Handler) http.Handler {
	first := make(chan struct{}, 1)
	first <- struct{}{}
	close(first)
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasSuffix(r.URL.Path, method) {
				if _, isFirst := <-first; isFirst {
					ctx, cut := context.WithCancel(r.Context())
					defer cut()
					s := &cutStream{w, r.Body, 1 << 20, cut}
					r = r.WithContext(ctx)
					r.Body = s
					next.ServeHTTP(s, r)
					panic(http.ErrAbortHandler)
				}
			}
			next.ServeHTTP(w, r)
		})
	}
}

func TestBrokenTransfersAreRepeated(t *testing.T) {
	t.Parallel()
	const shards, size = 8, 256 << 10
	from, to, folder := start(t, admin.Config{}, cutFirst("/Backup"), "a", "b"), start(t, admin.Config{}, cutFirst("/Restore"), "a"), t.TempDir()
	for i := range shards {
		from.write(fmt.Sprint(i), strings.Repeat("x", size))
	}
	from.run(0, "backed up 10 shards", "backup", folder)

	to.run(1, "outcome unknown", "restore", folder)
	to.run(0, "A restore is unfinished", "status")
	partial := t.TempDir()
	to.run(1, "no backup was made", "backup", partial)
	if left, err := os.ReadDir(partial); len(left) > 0 || err != nil {
		t.Errorf("a failed backup left %v: %v", left, err)
	}
	to.run(0, "restored 10 shards", "restore", folder)
	to.run(0, `"restoring": false`, "status", "--json")
	for i := range shards {
		to.expectBytes(fmt.Sprint(i), size)
	}
}

func TestCommandsTakeAShardsName(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b")
	a.write("to/do", "x")
	a.write("other", "x")
	if list := a.run(0, "to/do", "shard", "list", "note/to/do"); strings.Contains(list, "other") {
		t.Errorf("another shard is listed:\n%s", list)
	}
	a.run(0, "1 of 1 shard verified", "verify", "note/other")
	a.run(0, "1 shard now on b", "shard", "move", "note/other", "--to", "b")
	a.run(0, "until 'notes admin shard unpin'", "status")
	a.run(1, `no shard is named "note/nope"`, "shard", "list", "note/nope")
	a.run(2, "KIND/NAME; 'notes admin shard list'", "shard", "list", "other")
}

func TestForceAllTakesOnlyShardsWithoutAQuorum(t *testing.T) {
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	for _, name := range []string{"one", "two", "safe"} {
		a.write(name, "text")
	}
	a.run(0, "", "shard", "move", "note/safe", "--to", "a")
	a.run(0, "", "verify")            // so a has the writes
	t.Setenv("RAFT_HOST_ALL", "true") // which must not count
	a.run(2, "or give --all", "shard", "force", "--accept-data-loss")
	a.run(2, "or give --all", "shard", "force", "1", "--all")
	a.run(0, "every shard has a quorum", "shard", "force", "--all", "--accept-data-loss")
	a.stop["b"]()
	a.stop["c"]()
	for { // a leader believes in its quorum for a while
		if plan := a.runAny("shard", "force", "--all"); strings.Count(plan, "can never rejoin: b,c") == 5 {
			if !strings.Contains(plan, "(note/one):") || strings.Contains(plan, "safe") || len(a.hosts["a"].Hosts()) != 3 {
				t.Fatalf("the plan is wrong, or was carried out:\n%s", plan)
			}
			break
		}
	}
	a.run(0, "5 shards forced", "shard", "force", "--all", "--lost", "b,c", "--accept-data-loss")
	for _, name := range []string{"one", "two", "safe"} {
		a.expectBytes(name, 4)
	}
	a.write("new", "text")
}

// runAny returns a command's output, whatever its status.
func (a *app) runAny(args ...string) string {
	var out strings.Builder
	commands.Run(a.Context(), "notes admin", append(args, "--endpoints", a.endpoints[0]), &out, io.Discard)
	return out.String()
}

func TestUsageGivesTheProgramsNameOnce(t *testing.T) {
	var out strings.Builder
	commands.Run(t.Context(), "notes admin", []string{"--help"}, &out, &out)
	if !strings.Contains(out.String(), "  notes admin [flags]") {
		t.Error(&out)
	}
}
