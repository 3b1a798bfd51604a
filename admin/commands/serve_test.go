package commands_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/admin/commands"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/identity"
)

const asProgram = "COMMANDS_TEST_AS_PROGRAM"

// TestMain lets the test binary stand in for a service, which writes once and then interrupts itself.
func TestMain(m *testing.M) {
	if os.Getenv(asProgram) == "" {
		os.Exit(m.Run())
	}
	text := flag.String("text", "", "what to write")
	commands.Main(func(ctx context.Context, node cluster.Config, cfg admin.Config) error {
		node.Named = map[string]shard.Factory{named.Name(): named.Open}
		return admin.Run(ctx, node, cfg, func(c *cluster.Cluster) http.Handler {
			n, err := cluster.BindNames(named, c).Write(ctx, "first", *text)
			fmt.Println(node.Host.Name, node.Host.Labels[cluster.ZoneLabel], *text, n, err)
			self, _ := os.FindProcess(os.Getpid())
			_ = self.Signal(os.Interrupt)
			return nil
		})
	})
}

func TestMainIsAWholeProgram(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	program, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	run := func(status int, want, line string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), program, strings.Fields(line)...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), asProgram+"=1", "RAFT_HOST_ZONE=rack")
		if out, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != status || !strings.Contains(string(out), want) {
			t.Fatalf("%s: %v, want status %d and %q\n%s", line, err, status, want, out)
		}
	}
	const serve = "serve --name a --dir a --key-file key --listen 127.0.0.1:0 --api 127.0.0.1:0 "
	run(0, "", "keygen key")
	run(2, `"dir", "name" not set`, "serve --key-file key")
	run(2, "is not NAME=ADDR", serve+"--bootstrap a")
	run(2, "must be quic or tcp", serve+"--transport pigeon")
	run(0, "a rack hello 1 <nil>", serve+"--text hello")
	run(0, "a rack again 2 <nil>", serve+"--text again --transport tcp")
	run(0, "Compare all replicas", "verify --help")
}

func TestServeFreesItsPortWhenNoHostOpens(t *testing.T) {
	t.Parallel()
	key, refusal, addr := filepath.Join(t.TempDir(), "key"), errors.New("no database"), ""
	if err := identity.CreateKeyFile(key); err != nil {
		t.Fatal(err)
	}
	cmd := commands.Serve(func(ctx context.Context, node cluster.Config, _ admin.Config) error {
		addr = node.Host.Transport.Addr()
		return refusal
	})
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetArgs([]string{"--name", "a", "--dir", "unused", "--key-file", key, "--listen", "127.0.0.1:0"})
	if err := cmd.ExecuteContext(t.Context()); !errors.Is(err, refusal) {
		t.Fatal(err)
	}
	socket, err := net.ListenPacket("udp", addr)
	if err != nil {
		t.Fatal(err)
	}
	socket.Close()
}
