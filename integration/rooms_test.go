package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

// A chat is a running examples/rooms, whose four hosts have consecutive ports.
type chat struct {
	*testing.T
	process *harness.Process
	port    int
}

func startChat(t *testing.T, program, dir string, port int) chat {
	c := chat{t, harness.SpawnProgram(t, "rooms", program, nil, "-port", fmt.Sprint(port), "-dir", dir), port}
	c.process.AwaitOutput("ready")
	return c
}

func (c chat) addr(host int) string { return fmt.Sprint("127.0.0.1:", c.port+host) }

// request may be called from any goroutine.
func (c chat) request(host int, method, path, body string) (int, string) {
	req, err := http.NewRequestWithContext(c.Context(), method, "http://"+c.addr(host)+path, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	res, err := harness.HTTP.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer res.Body.Close()
	text, err := io.ReadAll(res.Body)
	if err != nil {
		return 0, err.Error()
	}
	return res.StatusCode, string(text)
}

func (c chat) post(host int, room, message string) {
	if status, text := c.request(host, http.MethodPost, "/rooms/"+room, message); status != http.StatusOK {
		c.Errorf("posting to %s through host %d: %d %s", room, host, status, text)
	}
}

func (c chat) messages(host int, room string) (list []string) {
	c.Helper()
	status, text := c.request(host, http.MethodGet, "/rooms/"+room, "")
	if err := json.Unmarshal([]byte(text), &list); status != http.StatusOK || err != nil {
		c.Fatalf("reading %s through host %d: %d %s", room, host, status, text)
	}
	return list
}

// operate runs the stock command against the first host.
func (c chat) operate(args ...string) string {
	c.Helper()
	r := harness.Run(c.T, nil, "", append(args, "--endpoints", c.addr(0))...)
	if r.Status != 0 {
		c.Fatalf("%q: %v", args, r)
	}
	return r.Stdout
}

// voters returns each room's voters, as the stock command lists them.
func (c chat) voters() map[string][]string {
	c.Helper()
	var list struct {
		Shards []struct {
			Kind, Name string
			Voters     []string
		}
	}
	if err := json.Unmarshal([]byte(c.operate("shard", "list", "--json")), &list); err != nil {
		c.Fatal(err)
	}
	voters := map[string][]string{}
	for _, s := range list.Shards {
		if s.Kind != "room" || voters[s.Name] != nil {
			c.Fatalf("the shards are %+v", list.Shards)
		}
		voters[s.Name] = s.Voters
	}
	return voters
}

func TestTheStockCommandOperatesRooms(t *testing.T) {
	t.Parallel()
	const rooms = 12
	program, dir, port := filepath.Join(t.TempDir(), "rooms.exe"), t.TempDir(), harness.Ports(t)
	workshop{t, "..", os.Environ()}.run("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", program, "./examples/rooms")
	old := startChat(t, program, dir, port)

	// Every host races to create every room.
	var posting sync.WaitGroup
	for room := range rooms {
		for host := range 4 {
			posting.Go(func() { old.post(host, fmt.Sprint("r", room), fmt.Sprint("from ", host)) })
		}
	}
	posting.Wait()
	if voters := old.voters(); len(voters) != rooms {
		t.Fatalf("the rooms are %v", voters)
	}

	_, events := stream(t, "http://"+old.addr(3)+"/rooms/r0/events")
	ready := events("id: ")
	events("data:")
	posting.Go(func() {
		for i := range 20 * rooms {
			old.post(i%4, fmt.Sprint("r", i%rooms), fmt.Sprint("during the drain ", i))
		}
	})
	old.operate("host", "drain", "d")
	posting.Wait()
	for room, voters := range old.voters() {
		if !slices.Equal(voters, []string{"a", "b", "c"}) {
			t.Errorf("after the drain of d, %s is on %v", room, voters)
		}
	}
	for i := 0; i < 20*rooms; i += rooms {
		if got := events("data: "); got != fmt.Sprint("during the drain ", i) {
			t.Fatalf("the stream has %q in place of message %d", got, i)
		}
	}
	old.operate("verify")
	want := map[string][]string{}
	for room := range old.voters() {
		if want[room] = old.messages(3, room); len(want[room]) != 4+20 {
			t.Errorf("%s has %q", room, want[room])
		}
	}
	for _, args := range [][]string{{"status"}, {"host", "list"}, {"balance", "plan"}, {"upgrade", "status"}} {
		old.operate(args...)
	}
	for _, path := range []string{"/", "/metrics", "/healthz", "/readyz"} {
		if status, text := old.request(1, http.MethodGet, path, ""); status != http.StatusOK {
			t.Errorf("%s: %d %s", path, status, text)
		}
	}

	backup := filepath.Join(t.TempDir(), "backup")
	old.operate("backup", backup)
	old.process.Kill()
	restarted, restored := startChat(t, program, dir, port), startChat(t, program, t.TempDir(), port+4)
	restored.operate("restore", backup)
	_, events = stream(t, "http://"+restarted.addr(1)+"/rooms/r0/events?from="+ready)
	if status, _ := stream(t, "http://"+restored.addr(1)+"/rooms/r0/events?from="+ready); status != http.StatusGone || events("data: during the drain ") != "0" {
		t.Errorf("a cursor must outlast a restart, and not a restore, which gives status %d", status)
	}
	for _, c := range []chat{restarted, restored} {
		for room, messages := range want {
			if got := c.messages(2, room); !slices.Equal(got, messages) {
				t.Errorf("%s has %q, want %q", room, got, messages)
			}
		}
		c.post(1, "new", "hello")
		c.operate("verify")
		c.process.Stop()
	}
}
