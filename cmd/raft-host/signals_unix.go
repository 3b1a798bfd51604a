//go:build unix

package main

import (
	"os"
	"syscall"
)

// outputSignals would end a process that writes to a closed pipe, or suspend one
// that writes to its terminal from the background.
var outputSignals = []os.Signal{syscall.SIGPIPE, syscall.SIGTTOU}
