package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A process is a program that this one started, and that cannot outlive it.
type process struct {
	*exec.Cmd
	logPath string
}

func prepare(ctx context.Context, program string, args ...string) *process {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return &process{Cmd: cmd}
}

// spawn starts a program whose output goes to a file.
func spawn(ctx context.Context, logPath, program string, args ...string) (*process, error) {
	p := prepare(ctx, program, args...)
	return p, p.startLogging(logPath)
}

func (p *process) startLogging(logPath string) error {
	log, err := os.Create(logPath)
	if err != nil {
		return err
	}
	defer log.Close()
	p.logPath, p.Stdout, p.Stderr = logPath, log, log
	return p.Start()
}

func (p *process) kill() {
	// Both fail only if it has ended, or to report the signal.
	_ = p.Process.Kill()
	_ = p.Wait()
}

// awaitOutput waits until the process has printed some text, or has ended.
func (p *process) awaitOutput(ctx context.Context, text string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return until(ctx, 50*time.Millisecond, func() error {
		output, err := os.ReadFile(p.logPath)
		if err != nil || bytes.Contains(output, []byte(text)) {
			return err
		}
		if u, err := usageOf(p.Process.Pid); err != nil || u.ended {
			cancel()
		}
		return fmt.Errorf("%s did not print %q, but:\n%s", p.Path, text, output[max(0, len(output)-2000):])
	})
}

// processUsage is what the kernel says of a process.
type processUsage struct {
	cpu      time.Duration
	resident int64
	ended    bool
}

func usageOf(pid int) (processUsage, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return processUsage{}, err
	}
	// Fields are numbered as in proc(5). The second, the name, may hold spaces.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	field := func(n int) int64 {
		v, _ := strconv.ParseInt(fields[n-3], 10, 64) // The kernel prints only numbers there.
		return v
	}
	const tick = 10 * time.Millisecond
	return processUsage{
		cpu: time.Duration(field(14)+field(15)) * tick, resident: field(24) * int64(os.Getpagesize()), ended: fields[0] == "Z",
	}, nil
}

const binaryUsage = "run this raft-host `PROGRAM`; by default it is built from the checkout"

// daemon returns the raft-host program: the one given, or else a new build.
func (e *env) daemon(ctx context.Context, given string) (string, error) {
	return e.build(ctx, given, "raft-host", "..", "./cmd/raft-host")
}

// build returns the given program, or else builds one. Each is built in a module other
// than this one, so that the benchmarks' dependencies do not change its own.
func (e *env) build(ctx context.Context, given, name, module, pkg string) (string, error) {
	if given != "" {
		return given, nil
	}
	e.progress("building %s", name)
	path := filepath.Join(e.dir, name)
	if output, err := exec.CommandContext(ctx, "go", "build", "-C", module, "-o", path, pkg).CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s, from the bench directory: %w\n%s", name, err, output)
	}
	return path, nil
}
