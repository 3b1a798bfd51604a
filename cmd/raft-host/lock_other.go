//go:build !linux

package main

import (
	"os/exec"
	"syscall"
)

// supervise returns what signals a command once it has started.
func supervise(child *exec.Cmd) func(syscall.Signal) {
	return func(signal syscall.Signal) {
		if child.Process.Signal(signal) != nil { // Windows can only kill
			_ = child.Process.Kill() // it may have ended
		}
	}
}
