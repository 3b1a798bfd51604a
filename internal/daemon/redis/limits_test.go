package redis

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/daemon/admission"
)

const budgetBytes = 512 << 20

// connect serves one connection in memory, with no store behind it. When the test
// ends, the connection must have given back all that it took from the budget.
func connect(t *testing.T, cfg admin.Access, spent int) (*Server, net.Conn) {
	policy, err := admin.New(&host.Config{Logger: slog.New(slog.DiscardHandler)}, admin.Config{Access: cfg})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = policy.Close() })
	s := &Server{Config: Config{Policy: policy, Admission: admission.New(budgetBytes, budgetBytes)}, life: context.Background(), reading: context.Background()}
	s.Admission.Memory.Add(spent)
	client, socket := net.Pipe()
	s.work.Go(func() { s.serve(socket) })
	t.Cleanup(func() {
		_ = client.Close()
		if s.work.Wait(); s.Admission.Memory.Used() != int64(spent) {
			t.Errorf("%d bytes were not given back", s.Admission.Memory.Used()-int64(spent))
		}
	})
	return s, client
}

func withArgument(words string, size int) string {
	command := fmt.Sprintf("*%d\r\n", len(strings.Fields(words))+1)
	for _, arg := range append(strings.Fields(words), strings.Repeat("x", size)) {
		command += fmt.Sprintf("$%d\r\n%s\r\n", len(arg), arg)
	}
	return command
}

func TestSlowClientsAreCutOffAndIdleOnesAreNot(t *testing.T) {
	tokens := filepath.Join(t.TempDir(), "tokens")
	if err := os.WriteFile(tokens, []byte("read reader-0123456789\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		tokens, send string
		stays        bool
	}{
		"it never authenticates": {tokens: tokens},
		"it stalls in a command": {send: "*2\r\n$4\r\nECHO\r\n"},
		"it never reads a reply": {send: "PING\r\n"},
		"it has nothing to say":  {stays: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			s, client := connect(t, admin.Access{TokensFile: c.tokens}, 0)
			_, _ = io.WriteString(client, c.send)
			time.Sleep(slowClient - time.Second)
			before := s.clients.Load()
			time.Sleep(2 * time.Second)
			if after := s.clients.Load(); before != 1 || (after == 1) != c.stays {
				t.Errorf("%s: %d connections just before the limit, and %d just after", name, before, after)
			}
		})
	}
}

func TestCommandsWaitBehindUnreadReplies(t *testing.T) {
	for spent, room := range map[int]int{0: maxUnsentBytes, budgetBytes - 8<<20: 8 << 20} {
		synctest.Test(t, func(t *testing.T) {
			s, client := connect(t, admin.Access{}, spent)
			_ = client.SetWriteDeadline(time.Now().Add(time.Second))
			echo, sent := []byte(withArgument("ECHO", 8<<10)), 0
			for ; sent < 2*room; sent += len(echo) {
				if _, err := client.Write(echo); err != nil {
					break
				}
			}
			if held := int(s.Admission.Memory.Used()) - spent; held < room || held > room+1<<20 || sent > held+1<<20 {
				t.Errorf("with room for %d bytes, the server took %d and holds %d", room, sent, held)
			}
		})
	}
}

func TestLargeInputIsRefusedPastItsLimit(t *testing.T) {
	set := withArgument("SET k", 1<<20)
	for name, c := range map[string]struct {
		spent int
		send  string
		want  replyError
	}{
		"a transaction":                 {0, "MULTI\r\n" + strings.Repeat(set, maxMultiBytes>>20), errMultiTooLarge},
		"a command, without memory":     {budgetBytes + 1, set, errOverBudget},
		"a transaction, without memory": {budgetBytes + 1, "MULTI\r\n" + strings.Repeat("GET k\r\n", 100), errOverBudget},
	} {
		synctest.Test(t, func(t *testing.T) {
			_, client := connect(t, admin.Access{}, c.spent)
			go func() { _, _ = io.WriteString(client, c.send) }()
			_ = client.SetReadDeadline(time.Now().Add(2 * time.Second))
			replies := bufio.NewScanner(client)
			for replies.Scan() && strings.HasPrefix(replies.Text(), "+") {
			}
			if got := replies.Text(); got != "-"+string(c.want) {
				t.Errorf("%s: got %q, %v", name, got, replies.Err())
			}
		})
	}
}
