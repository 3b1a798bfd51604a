//go:build !unix

package main

import (
	"os"
	"syscall"
)

// outputSignals would end a process that writes to a closed pipe.
var outputSignals = []os.Signal{syscall.SIGPIPE}
