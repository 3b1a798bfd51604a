// Package harness runs real raft-host processes for tests, on loopback or in
// network namespaces.
//
// A test package calls [Main] from its TestMain. A test then makes a [Cluster],
// starts hosts in it, and talks to them through the client or the command line.
package harness

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	mainModule  = "github.com/rafthost/raft-host"
	mainPackage = mainModule + "/cmd/raft-host"
)

// Patience bounds every wait. It is generous, for loaded machines.
const Patience = 90 * time.Second

// HTTP is a client whose requests fail after [Patience], so that a host that never answers cannot hang a test.
var HTTP = &http.Client{Timeout: Patience}

var binary string

// Main builds the binary, runs the tests and returns the exit status.
func Main(m *testing.M) int {
	dir, err := os.MkdirTemp("", "raft-host-test-")
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(dir)
	binary = filepath.Join(dir, "raft-host.exe")
	if err := build(); err != nil {
		fmt.Fprintln(os.Stderr, "building raft-host:", err)
		return 1
	}
	return m.Run()
}

// build builds the binary in its own module, so that the dependencies of a test
// module do not change it.
func build() error {
	out, err := outputIn("", "go", "list", "-m", "-f", "{{.Dir}}", mainModule)
	if err != nil {
		return err
	}
	root := strings.TrimSpace(string(out))
	_, err = outputIn(root, "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", binary, mainPackage)
	return err
}

// Command prepares a run of the binary that sees none of the caller's
// RAFT_HOST_ or OTEL_ variables.
func Command(ctx context.Context, args ...string) *exec.Cmd {
	return program(ctx, binary, args...)
}

func program(ctx context.Context, path string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool {
		return strings.HasPrefix(pair, "RAFT_HOST_") || strings.HasPrefix(pair, "OTEL_")
	})
	dieWithParent(cmd)
	return cmd
}

// A Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	// Status is the exit status, or -1 if the command did not end by itself.
	Status int
}

func (r Result) String() string {
	return fmt.Sprintf("exit status %d\nstdout: %.2000s\nstderr: %.4000s", r.Status, r.Stdout, r.Stderr)
}

// Run runs a command to its end, with more variables in its environment. It may
// be called from any goroutine.
func Run(t testing.TB, env []string, stdin string, args ...string) Result {
	return RunProgram(t, binary, env, stdin, args...)
}

// RunProgram is Run for another program.
func RunProgram(t testing.TB, path string, env []string, stdin string, args ...string) Result {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := program(ctx, path, args...)
	cmd.Env = append(cmd.Env, env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	start := time.Now()
	if err := cmd.Run(); cmd.ProcessState == nil {
		return Result{Stderr: err.Error(), Status: -1}
	}
	if took := time.Since(start); took > 2*time.Second {
		t.Logf("%.60q took %v", args, took.Round(time.Millisecond))
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Eventually waits until check returns nil, and fails with its last error.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", Patience, err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// EachTransport runs a test once for each transport, in parallel.
func EachTransport(t *testing.T, test func(t *testing.T, transport string)) {
	for _, transport := range []string{"quic", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			test(t, transport)
		})
	}
}
