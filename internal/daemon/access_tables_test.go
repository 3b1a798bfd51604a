package daemon_test

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/daemon/redis"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

// procedures yields the path of each procedure of the API, and its description.
func procedures(yield func(string, protoreflect.MethodDescriptor) bool) {
	protoregistry.GlobalFiles.RangeFilesByPackage("rafthost.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				if m := service.Methods().Get(j); !yield(fmt.Sprintf("/%s/%s", service.FullName(), m.Name()), m) {
					return false
				}
			}
		}
		return true
	})
}

// A procedure that is not named here must need the admin role, and be audited.
func TestEveryProcedureNeedsItsRole(t *testing.T) {
	g := startGuarded(t)
	forReaders := strings.Fields("ListHosts ListShards PlanBalance InspectHosts ListDoubts Get Scan ScanRange Count Routes Pipeline Watch WatchMany")
	forWriters := strings.Fields("Put Delete Increment Txn DeleteRange")
	bodies := map[string]string{"DeleteRange": `{"prefix":"eg=="}`, "Txn": `{"ops":[{"kind":"KIND_PUT","key":"eg=="}]}`}
	for path, m := range procedures {
		name := string(m.Name())
		reads, writes := slices.Contains(forReaders, name), slices.Contains(forWriters, name)
		for token, allowed := range map[string]bool{reader: reads, writer: reads || writes, owner: true} {
			answer := g.first(token, path, cmp.Or(bodies[name], "{}"), m.IsStreamingClient() || m.IsStreamingServer())
			if strings.Contains(answer, "permission_denied") == allowed {
				t.Errorf("%s with %s: %.200q", path, token, answer)
			}
		}
		if audited := strings.Contains(g.logged(), `"audit: action" host=a action=`+path+" token=alice"); audited == (reads || writes) {
			t.Errorf("%s: audited is %v", path, audited)
		}
	}
	g.all(writer, "/rafthost.v1.RangeService/DeleteRange", `{"all":true}`)
	if !strings.Contains(g.logged(), `"audit: action" host=a action=/rafthost.v1.RangeService/DeleteRange token=writer`) {
		t.Error("the deletion of every key was not audited")
	}
}

// askRedis returns the reply to one command, on a connection of its own.
func (g *guarded) askRedis(token, command string) string {
	conn, err := net.Dial("tcp", g.Cluster().Hosts()[0].Labels[redis.Label])
	g.check(err)
	defer conn.Close()
	g.check(conn.SetDeadline(time.Now().Add(time.Minute)))
	fmt.Fprintf(conn, "AUTH %s\r\n%s\r\nEND\r\n", token, command)
	var lines []string
	in := bufio.NewScanner(conn)
	for in.Scan() && !strings.HasPrefix(in.Text(), "-ERR unknown command 'END'") {
		lines = append(lines, in.Text())
	}
	g.check(in.Err())
	return strings.Join(lines[1:], " ")
}

// A command that is not named here must be refused, when its arguments are a key, to callers who may not read that key.
func TestEveryRedisCommandNeedsItsRole(t *testing.T) {
	g := startGuarded(t)
	const theirs = "b/{t}secret"
	forStrangers := strings.Fields("auth hello quit")
	forMonitors := slices.Concat(forStrangers, strings.Fields("ping echo time select readonly readwrite info client config cluster command"))
	forTenants := slices.Concat(forMonitors, strings.Fields("scan keys multi exec discard unwatch subscribe psubscribe unsubscribe punsubscribe"))
	forReaders := slices.Concat(forTenants, strings.Fields(
		"get mget getrange substr getbit bitcount lcs strlen exists type ttl pttl expiretime pexpiretime watch randomkey dbsize"))
	commands := slices.DeleteFunc(strings.Fields(g.askRedis(owner, "COMMAND LIST")), func(word string) bool { return word[0] < 'a' })
	if len(commands) < 60 {
		t.Fatalf("only these commands were found: %q", commands)
	}
	for _, name := range commands {
		command := name
		for strings.Contains(g.askRedis(monitor, command), "wrong number of arguments") {
			command += " " + theirs
		}
		for token, allowed := range map[string][]string{"wrong": forStrangers, monitor: forMonitors, tenant: forTenants, reader: forReaders} {
			reply := g.askRedis(token, command)
			refused := strings.Contains(reply, "NOPERM") || strings.Contains(reply, "NOAUTH Authentication")
			if refused == slices.Contains(allowed, name) {
				t.Errorf("%s with %s: %.200q", command, token, reply)
			}
		}
	}
	for command, want := range map[string]string{"FLUSHALL": "-NOPERM", "FLUSHDB": "-NOPERM", "GET " + theirs: "$1 1"} {
		if got := g.askRedis(writer, command); !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %q, want %q", command, got, want)
		}
	}
}

func TestAReaderWithPrefixesCannotWrite(t *testing.T) {
	g := startGuarded(t)
	c, ctx, mine := g.client(tenantReader), t.Context(), []byte("a/1")
	if _, err := c.Get(ctx, mine); err != nil {
		t.Error(err)
	}
	if _, err := c.Do(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Get, Key: mine}, {Kind: ops.Delete, Key: mine}}}); !errors.Is(err, client.ErrDenied) {
		t.Errorf("a transaction that writes: %v", err)
	}
	for _, txn := range []ops.Txn{{Consistency: ops.InTurn}, {Turn: 1}} {
		txn.Ops = []ops.Op{{Kind: ops.Get, Key: mine}}
		if _, err := c.Do(ctx, txn); !errors.Is(err, client.ErrDenied) {
			t.Errorf("a read that takes a turn: %v", err)
		}
	}
	if _, err := c.DeleteRange(ctx, ops.Range{Prefix: mine}); !errors.Is(err, client.ErrDenied) {
		t.Errorf("deleting a range: %v", err)
	}
	if got := g.askRedis(tenantReader, "DEL a/1"); !strings.HasPrefix(got, "-NOPERM") {
		t.Errorf("DEL: %q", got)
	}
}

func TestPagesAndCursorsShowNoOtherKeys(t *testing.T) {
	g := startGuarded(t)
	c, ctx := g.client(tenant), t.Context()
	for _, scan := range []ops.Scan{
		{Prefix: []byte("a/")}, {Prefix: []byte("a/"), Reverse: true},
		{From: []byte("a/"), End: []byte("a0")}, {From: []byte("a/"), End: []byte("a0"), Reverse: true},
	} {
		var shown []string
		scan.Limit = 1
		for more := true; more; {
			page, err := c.Scan(ctx, scan)
			g.check(err)
			for _, e := range page.Entries {
				shown = append(shown, string(e.Key))
			}
			if more = scan.Advance(page); more && !strings.HasPrefix(string(page.Next), "a/") {
				t.Errorf("a page ends at %q", page.Next)
			}
		}
		if slices.Sort(shown); fmt.Sprint(shown) != "[a/1 a/2]" {
			t.Errorf("%+v shows %q", scan, shown)
		}
	}

	var ready struct{ Cursor string }
	wider := g.send(owner, "/watch?initial", "", false)
	defer wider.Body.Close()
	g.check(json.NewDecoder(wider.Body).Decode(&ready))
	if _, err := c.Watch(ctx, ops.WatchRequest{Key: []byte("a/"), After: ready.Cursor}); !errors.Is(err, feed.ErrBadCursor) {
		t.Errorf("with the cursor of a wider watch: %v", err)
	}
}
