package harness

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// A Process is the binary running in the background. It is killed when the
// test ends, and the end of its output is shown if the test failed.
type Process struct {
	t       testing.TB
	name    string
	output  string
	process *os.Process
	done    chan struct{}
	status  int
}

// Spawn starts a process. The name is for messages.
func Spawn(t testing.TB, name string, env []string, args ...string) *Process {
	t.Helper()
	return SpawnProgram(t, name, binary, env, args...)
}

// SpawnProgram is Spawn for another program.
func SpawnProgram(t testing.TB, name, path string, env []string, args ...string) *Process {
	t.Helper()
	p := &Process{t: t, name: name, output: filepath.Join(t.TempDir(), "output"), done: make(chan struct{})}
	out, err := os.Create(p.output)
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	cmd := program(context.Background(), path, args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, env...), out, out
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p.process = cmd.Process
	go func() {
		defer close(p.done)
		_ = cmd.Wait() // the status says it
		p.status = cmd.ProcessState.ExitCode()
	}()
	t.Cleanup(func() {
		p.Kill()
		output := p.Output()
		if crash := strings.Index(output, "\ngoroutine "); crash >= 0 {
			t.Errorf("%s crashed:\n%.6000s", name, output[max(0, crash-2000):])
		} else if race := strings.Index(output, "WARNING: DATA RACE"); race >= 0 {
			t.Errorf("%s has a race:\n%.6000s", name, output[race:])
		} else if t.Failed() {
			t.Logf("output of %s:\n%s", name, output[max(0, len(output)-4000):])
		}
	})
	return p
}

// Output returns what the process has written so far, to both streams.
func (p *Process) Output() string {
	data, err := os.ReadFile(p.output)
	if err != nil {
		p.t.Error(err)
	}
	return string(data)
}

// Running reports whether the process has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// AwaitOutput waits until the output holds some text.
func (p *Process) AwaitOutput(text string) {
	p.t.Helper()
	Eventually(p.t, func() error {
		running := p.Running()
		if strings.Contains(p.Output(), text) {
			return nil
		}
		if !running {
			p.t.Fatalf("%s ended with status %d before it printed %q", p.name, p.status, text)
		}
		return fmt.Errorf("%s has not printed %q", p.name, text)
	})
}

// Pid returns the process's id.
func (p *Process) Pid() int { return p.process.Pid }

// Signal sends a signal, such as SIGSTOP.
func (p *Process) Signal(sig os.Signal) {
	if err := p.process.Signal(sig); err != nil {
		p.t.Errorf("%s: %v", p.name, err)
	}
}

// Wait returns the exit status.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		p.Signal(syscall.SIGQUIT) // for its stacks
		p.t.Fatalf("%s is still running after %v", p.name, Patience)
	}
	return p.status
}

// Kill is kill -9.
func (p *Process) Kill() {
	_ = p.process.Kill() // it may have ended
	<-p.done
}

// Stop sends SIGTERM, and requires a clean exit.
func (p *Process) Stop() {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	if status := p.Wait(); status != 0 {
		p.t.Fatalf("%s exited with status %d after SIGTERM", p.name, status)
	}
}

// Ports reserves 255 consecutive ports for a test, and returns the first. They
// are below those that the system hands out, so they stay free while a host is
// down. Holding the block's last port keeps other tests out of it.
func Ports(t testing.TB) int {
	t.Helper()
	const first, size, blocks = 10240, 256, 64
	for _, block := range rand.Perm(blocks) {
		base := first + block*size
		if lock, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", base+size-1)); err == nil {
			t.Cleanup(func() { _ = lock.Close() })
			return base
		}
	}
	t.Fatal("no free block of ports")
	return 0
}
