package main

import (
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/term"
)

// supervise makes a command die with this process, and returns what signals it once it has started.
// That reaches its children too, unless it has the terminal, which it could not read from a group
// of its own.
func supervise(child *exec.Cmd) func(syscall.Signal) {
	stdin, isFile := child.Stdin.(*os.File)
	ownGroup := !isFile || !term.IsTerminal(int(stdin.Fd()))
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: ownGroup}
	return func(signal syscall.Signal) { // either call fails only if nothing is left to stop
		if ownGroup {
			_ = syscall.Kill(-child.Process.Pid, signal)
		} else {
			_ = child.Process.Signal(signal)
		}
	}
}
